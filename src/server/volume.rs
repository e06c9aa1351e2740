//! The remedy for a container's data directory that belongs to someone else. Only the host can apply it.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::config::hostname;
use crate::store::{OpenError, Store};

/// Names the host's side of the mount, where that is the cause.
pub fn explain(error: OpenError) -> anyhow::Error {
    let advice = match &error {
        OpenError::Unusable { path, error } if error.kind() == ErrorKind::PermissionDenied => advice(path)
            .map(|advice| format!("cannot use the data directory {}: {error}; {advice}", path.display())),
        _ => None,
    };
    advice.map_or_else(|| error.into(), anyhow::Error::msg)
}

fn advice(path: &Path) -> Option<String> {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let is_under_docker = ["/.dockerenv", "/run/.containerenv"].iter().any(|file| Path::new(file).exists());
    let owner = path.metadata().ok()?.uid();
    if !is_under_docker || owner == user {
        return None;
    }
    let source = mount_source(&std::fs::read_to_string("/proc/self/mountinfo").ok()?, path)?;
    // Whatever else is in the directory, such as `registry:2`'s data, can stay as it is.
    let chown = format!("chown {}{user}:{group}", if Store::exists(path) { "-R " } else { "" });
    Some(format!(
        "it is the host's directory {source:?}, which belongs to user {owner}, and pullgate runs as user {user}. \
         On the host, run `sudo {chown} {source:?}`, with the mount point in front if that file system is not \
         the host's root. Or run `docker run --rm --volumes-from {} busybox {chown} {}`",
        hostname(),
        path.display(),
    ))
}

/// The directory that is mounted at `path`, as its own file system names it.
fn mount_source(mountinfo: &str, path: &Path) -> Option<String> {
    let source = mountinfo.lines().rev().find_map(|line| {
        let mut fields = line.split(' ').skip(3).map(|field| field.replace("\\040", " "));
        let (source, target) = (fields.next()?, fields.next()?);
        (Path::new(&target) == path).then_some(source)
    });
    source.filter(|source| source != "/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_of_the_topmost_mount_and_never_a_whole_file_system() {
        let mounts = "1 0 8:1 /old /data rw - ext4 /dev/sda1 rw\n2 1 8:1 /srv/my\\040images /data rw - ext4 /dev/sda1 rw\n\
                      3 0 8:2 / /disk rw - ext4 /dev/sdb rw\n";
        let sources = ["/data", "/disk", "/other"].map(|path| mount_source(mounts, Path::new(path)));
        assert_eq!(sources, [Some("/srv/my images".into()), None, None]);
    }
}
