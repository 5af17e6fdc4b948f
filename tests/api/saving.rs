//! Where a save writes, and what it keeps of the old file: links, permissions and owners.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use refrain::{Device, Engine, Error, HostTensor, check_writable, write_file};

use crate::support::{engine, passes, refused, role, skip};

/// The user and the group `nobody`.
const NOBODY: u32 = 65534;

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn is_checkpoint(path: &Path) -> bool {
    HostTensor::load_all(path).is_ok_and(|tensors| tensors.contains_key("refrain.seed"))
}

#[test]
fn a_read_only_file_is_refused_also_through_a_link() {
    let folder = tempfile::tempdir().unwrap();
    let [blob, link] = ["blob", "link"].map(|name| folder.path().join(name));
    fs::write(&blob, "old").and_then(|()| symlink("blob", &link)).unwrap();
    set_mode(&blob, 0o444);
    for path in [&blob, &link] {
        assert!(matches!(engine().save(path), Err(Error::Io { kind: ErrorKind::PermissionDenied, .. })));
        refused(write_file(path, "new"), "is read-only");
        refused(check_writable(path), "is read-only");
    }
    assert_eq!((fs::read(&link).unwrap(), blob.metadata().unwrap().mode() & 0o777), (b"old".to_vec(), 0o444));
    assert!(link.is_symlink() && folder.path().read_dir().unwrap().count() == 2);
}

#[test]
fn a_dangling_link_is_followed_and_a_loop_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [latest, inner, target, circle] =
        ["latest", "run/inner", "run/w", "circle"].map(|name| folder.path().join(name));
    symlink("run/inner", &latest).and_then(|()| symlink("circle", &circle)).unwrap();
    refused(engine().save(&latest), "its folder does not exist");
    fs::create_dir(folder.path().join("run")).and_then(|()| symlink("w", &inner)).unwrap();
    let foreseen = check_writable(&latest).unwrap();
    engine().save(&latest).unwrap();
    assert!(is_checkpoint(&target) && foreseen == target.canonicalize().unwrap());
    assert!(matches!(engine().save(&circle), Err(Error::Io { .. })));
    assert!([latest, inner, circle].iter().all(|link| link.is_symlink()));
}

#[test]
fn the_longest_name_is_saved_and_a_stray_file_is_no_obstacle() {
    let folder = tempfile::tempdir().unwrap();
    let [long, plain, blocked] = [&"n".repeat(255), "plain", "blocked"].map(|name| folder.path().join(name));
    fs::write(folder.path().join(".plain.partial"), "stray").unwrap();
    fs::create_dir(folder.path().join(".blocked.partial")).unwrap();
    for path in [long, plain, blocked] {
        engine().save(&path).unwrap();
        assert!(is_checkpoint(&path));
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 4);
}

#[test]
fn the_mode_and_the_owner_stay() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w");
    fs::write(&path, "old").unwrap();
    set_mode(&path, 0o640);
    if chown(&path, Some(NOBODY), Some(NOBODY)).is_err() {
        skip("saving over another user's file, which needs root");
    }
    let access = || path.metadata().map(|found| (found.mode(), found.uid(), found.gid())).unwrap();
    let before = access();
    engine().save(&path).unwrap();
    assert!(is_checkpoint(&path) && access() == before);
}

/// Permissions do not bind root, who therefore runs the saves as `nobody`.
#[test]
fn a_folder_that_cannot_be_listed_and_another_users_files() {
    let save_in = |folder: &Path| {
        let engine = Engine::new(Device::cpu()).unwrap();
        for path in ["unlisted/w", "unlisted/w", "sticky/w"].map(|name| folder.join(name)) {
            engine.save(&path).unwrap();
            assert!(is_checkpoint(&path));
        }
        engine
    };
    if let Some(folder) = role() {
        return refused(save_in(folder.as_ref()).save(Path::new(&folder).join("unlisted/theirs")), "ermission denied");
    }
    let root = tempfile::tempdir().unwrap();
    let [unlisted, sticky, program] = ["unlisted", "sticky", "program"].map(|name| root.path().join(name));
    [&unlisted, &sticky].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    for (file, mode) in [(unlisted.join("theirs"), 0o644), (sticky.join(".w.partial"), 0o666)] {
        fs::write(&file, "old").unwrap();
        set_mode(&file, mode);
    }
    [(root.path(), 0o755), (&unlisted, 0o333), (&sticky, 0o1777)].iter().for_each(|&(path, mode)| set_mode(path, mode));
    // The folder that the tests were built in may be closed to other users.
    fs::copy(std::env::current_exe().unwrap(), &program).unwrap();
    let as_nobody = || {
        let mut command = Command::new(&program);
        command.uid(NOBODY).gid(NOBODY).current_dir(&root).env_clear().env("REFRAIN_TEST_ROLE", root.path());
        command
    };
    if as_nobody().arg("--list").output().is_ok() {
        passes(as_nobody().args(["--exact", "saving::a_folder_that_cannot_be_listed_and_another_users_files"]));
    } else {
        skip("saving beside another user's files, which needs root");
        save_in(root.path());
    }
    set_mode(&unlisted, 0o755);
    assert_eq!(fs::read(unlisted.join("theirs")).unwrap(), b"old");
}
