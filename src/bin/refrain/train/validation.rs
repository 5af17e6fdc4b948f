//! The user's own rows to evaluate on, in place of a share of the training rows.

use std::path::{Path, PathBuf};

use super::data::Dataset;
use super::objective::Objective;
use crate::values::{self, NamedTensor, TensorFile};
use crate::{CommandError, CommandResult, note};

#[derive(clap::Args)]
pub struct ValidationArgs {
    /// An input's rows to evaluate after each epoch, in any form of --feed. No training row is then held out
    #[arg(long, value_name = "NAME=FILE", conflicts_with = "held_out")]
    validation: Vec<String>,
    /// Their labels [default: from a --validation FILE, under the key of --labels]
    #[arg(long, value_name = "FILE", requires_all = ["validation", "labels"])]
    validation_labels: Option<PathBuf>,
}

impl ValidationArgs {
    pub fn is_given(&self) -> bool {
        !self.validation.is_empty()
    }

    /// Every path that these flags may read.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let labels = self.validation_labels.iter().map(|file| TensorFile::new(file).path);
        values::feed_files(&self.validation).chain(labels)
    }

    /// The validation set that goes with `training`, whose labels are from `labels`.
    pub fn read(
        &self,
        training: &Dataset,
        labels: Option<&Path>,
        objective: &Objective,
    ) -> CommandResult<Option<Dataset>> {
        if !self.is_given() {
            return Ok(None);
        }
        let given = values::read_feeds(&self.validation, &training.accepted_names(), "--validation")?;
        let labels = labels.map(|labels| self.labels(TensorFile::new(labels).key.unwrap_or("labels"))).transpose()?;
        let mut data = training.with_rows(given, labels)?;
        if let Some(labels) = &mut data.labels {
            *labels = objective.checked_labels(labels).map_err(|error| match error {
                CommandError::Failed(cause) => CommandError::Failed(format!("in the validation labels, {cause}")),
                other => other,
            })?;
        }
        // The padding of a partial batch cannot be taken out of a loss that the model has summed itself.
        if let Some(batch) = data.fixed_batch.filter(|batch| !objective.has_rows && data.rows % batch > 0) {
            let problem = format!("the model fixes the batch at {batch} and its output has no rows");
            if data.rows < batch {
                return Err(CommandError::Failed(format!("{problem}, so {} validation rows are too few", data.rows)));
            }
            note(format!("{problem}, so the last {} validation rows are left out", data.rows % batch));
            data.rows -= data.rows % batch;
        }
        Ok(Some(data))
    }

    fn labels(&self, key: &str) -> CommandResult<NamedTensor> {
        if let Some(file) = &self.validation_labels {
            return TensorFile::new(file).load(key);
        }
        for path in self.validation.iter().map(Path::new).filter(|path| path.is_file()) {
            if let Some(tensor) = refrain::HostTensor::load_some(path, |own| own == key)?.remove(key) {
                return Ok(NamedTensor { name: key.to_owned(), tensor, file: Some(path.display().to_string()) });
            }
        }
        Err(CommandError::Misuse(format!("give --validation-labels, or a --validation FILE that has the key {key:?}")))
    }
}
