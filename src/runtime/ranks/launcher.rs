//! Reads the rank, the world size and the rendezvous address from the environment variables that a launcher has set.

use std::time::Duration;

use super::{MAX_RANKS, Ranks, Rendezvous};
use crate::base::{Error, Result, random};

const ADDRESS: &str = "NCCL_COMM_ID";
const TIMEOUT: &str = "REFRAIN_COLLECTIVE_TIMEOUT";
/// The first of these that is set names the job. One torchrun may be started in each of several Slurm steps, so they do not add up.
const JOB_NAMES: [&str; 4] = ["REFRAIN_JOB", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID"];

/// For torchrun, Open MPI, MPICH and Slurm: the variables for the world size, the rank and the local rank. The first
/// match wins, so a launcher comes before those that may have started it. Slurm sets `SLURM_NTASKS` in a batch script
/// too, but `SLURM_STEP_NUM_TASKS` only under srun.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["WORLD_SIZE", "RANK", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"],
];

fn invalid_setting(name: &str, value: &str, reason: impl Into<String>) -> Error {
    Error::InvalidSetting { name: name.to_owned(), value: value.to_owned(), reason: reason.into() }
}

/// A variable's value, unless it is unset or blank.
fn text_of(env_var: &dyn Fn(&str) -> Option<String>, name: &str) -> Option<String> {
    env_var(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The variables of the launcher that has started this process. A job's script may export `WORLD_SIZE` for all its
/// tasks, so a launcher that gives a rank too comes before one that does not. A single rank needs no number.
fn find(env_var: &dyn Fn(&str) -> Option<String>) -> Option<[&'static str; 3]> {
    let is_set = |name: &str| text_of(env_var, name).is_some();
    let mut with_count = LAUNCHERS.into_iter().filter(|[count, ..]| is_set(count));
    with_count
        .clone()
        .find(|[count, rank, _]| is_set(rank) || text_of(env_var, count).as_deref() == Some("1"))
        .or_else(|| with_count.next())
}

pub(super) fn has_started_several(env_var: &dyn Fn(&str) -> Option<String>) -> bool {
    find(env_var).and_then(|[count, ..]| text_of(env_var, count)?.parse::<usize>().ok()).is_some_and(|count| count > 1)
}

pub(super) fn read(env_var: &dyn Fn(&str) -> Option<String>) -> Result<Ranks> {
    let text = |name: &str| text_of(env_var, name);
    let number = |name: &str, min: usize, max: usize| {
        let value = text(name).unwrap_or_default();
        let number = value.parse().ok().filter(|number| (min..=max).contains(number));
        number.ok_or_else(|| invalid_setting(name, &value, format!("expected a whole number from {min} to {max}")))
    };
    let Some([count, rank, local_rank]) = find(env_var) else {
        return Ok(Ranks::alone());
    };
    if let Some(exported) = text("WORLD_SIZE").filter(|exported| Some(exported) != text(count).as_ref()) {
        tracing::warn!("WORLD_SIZE is {exported}, but RANK is not set, so {count} gives the number of ranks");
    }
    let count = number(count, 1, MAX_RANKS)?;
    if count == 1 {
        return Ok(Ranks::alone());
    }
    if text(rank).is_none() {
        let reason =
            format!("there are {count} ranks, so start each with torchrun, mpirun or srun, or set it for each");
        return Err(invalid_setting(rank, "", reason));
    }
    let rank = number(rank, 0, count - 1)?;
    // Under srun, `PMI_SIZE` may be set without MPICH's own variable.
    let local_rank = [local_rank, "SLURM_LOCALID"].into_iter().find(|name| text(name).is_some());
    let local_rank = local_rank.map_or(Ok(rank), |name| number(name, 0, count - 1))?;

    let address = match (text(ADDRESS), text("MASTER_ADDR")) {
        (Some(address), _) => {
            let port = address
                .rsplit_once(':')
                .filter(|(host, _)| !host.is_empty())
                .and_then(|(_, port)| port.parse::<u16>().ok());
            match port.filter(|&port| port > 0) {
                None => return Err(invalid_setting(ADDRESS, &address, "expected HOST:PORT, with the host of rank 0")),
                Some(port) if text("MASTER_PORT") == Some(port.to_string()) => {
                    return Err(invalid_setting(
                        ADDRESS,
                        &address,
                        "that port is the launcher's own, so choose another",
                    ));
                }
                Some(_) => None,
            }
        }
        (None, Some(host)) => {
            let host = if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host };
            Some(format!("{host}:{}", number("MASTER_PORT", 1, usize::from(u16::MAX) - 1)? + 1))
        }
        (None, None) => {
            return Err(invalid_setting(
                ADDRESS,
                "",
                "the ranks need a place to meet; set it to rank 0's host and a free port",
            ));
        }
    };
    let job = random::name_bits(&JOB_NAMES.into_iter().find_map(text).unwrap_or_default());
    let ranks = Ranks { local_rank, job, ..Ranks::new(rank, count, Rendezvous::Address(address)) };
    let Some(seconds) = text(TIMEOUT) else { return Ok(ranks) };
    let timeout = seconds
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|time| !time.is_zero());
    Ok(ranks
        .timeout(timeout.ok_or_else(|| invalid_setting(TIMEOUT, &seconds, "expected a positive number of seconds"))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_from(variables: &str) -> Result<(usize, usize, usize, Option<String>)> {
        let find = |name: &str| {
            variables
                .split(' ')
                .find_map(|assignment| assignment.strip_prefix(name)?.strip_prefix('='))
                .map(str::to_owned)
        };
        read(&find).map(|Ranks { rank, count, local_rank, rendezvous, .. }| {
            let Rendezvous::Address(address) = rendezvous else { panic!() };
            (rank, count, local_rank, address)
        })
    }

    #[test]
    fn each_launcher_gives_a_place() {
        let torchrun =
            "WORLD_SIZE=8 RANK=5 LOCAL_RANK=1 MASTER_ADDR=::1 MASTER_PORT=29500 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1";
        assert_eq!(read_from(torchrun), Ok((5, 8, 1, Some("[::1]:29501".to_owned()))));
        for variables in [
            "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1",
            "PMI_SIZE=4 PMI_RANK=3 MPI_LOCALRANKID=1",
            "PMI_SIZE=4 PMI_RANK=3 SLURM_LOCALID=1",
            "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1",
            "WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1",
            "WORLD_SIZE=4 RANK= SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1",
            "WORLD_SIZE=4 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1",
        ] {
            assert_eq!(read_from(&format!("{variables} NCCL_COMM_ID=127.0.0.1:4000")), Ok((3, 4, 1, None)));
        }
        for alone in
            ["", "SLURM_NTASKS=4 SLURM_PROCID=0", "WORLD_SIZE=1", "WORLD_SIZE=1 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3"]
        {
            assert_eq!(read_from(alone), Ok((0, 1, 0, None)));
        }
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (variables, culprit) in [
            ("WORLD_SIZE=two", "WORLD_SIZE"),
            ("WORLD_SIZE=2", "RANK"),
            ("WORLD_SIZE=2 SLURM_NTASKS=2 SLURM_PROCID=0", "RANK"),
            ("WORLD_SIZE=2 RANK=2", "RANK"),
            ("WORLD_SIZE=2 RANK=1 LOCAL_RANK=-1", "LOCAL_RANK"),
            ("WORLD_SIZE=2 RANK=1", ADDRESS),
            ("WORLD_SIZE=2 RANK=1 NCCL_COMM_ID=127.0.0.1", ADDRESS),
            ("WORLD_SIZE=2 RANK=1 NCCL_COMM_ID=127.0.0.1:29500 MASTER_PORT=29500", ADDRESS),
            ("WORLD_SIZE=2 RANK=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=65535", "MASTER_PORT"),
            ("WORLD_SIZE=2 RANK=1 NCCL_COMM_ID=127.0.0.1:4000 REFRAIN_COLLECTIVE_TIMEOUT=nan", TIMEOUT),
        ] {
            assert!(
                matches!(read_from(variables), Err(Error::InvalidSetting { name, .. }) if name == culprit),
                "{variables}"
            );
        }
    }
}
