//! What to do about a data directory that cannot be used.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::layout::is_data_dir;

pub fn advice_on_directory(path: &Path, error: &io::Error) -> String {
    let advice = match error.kind() {
        ErrorKind::PermissionDenied => on_permission(path),
        ErrorKind::ReadOnlyFilesystem => "mount a writable volume there, or pass another --data-dir".into(),
        ErrorKind::StorageFull => return "free some space or inodes, or pass another --data-dir".into(),
        _ => return "pass a directory that pullgate can write to as --data-dir".into(),
    };
    match is_data_dir(path) {
        true => format!("{advice}. To serve it as it is, use `serve --offline --read-only`"),
        false => advice,
    }
}

fn on_permission(path: &Path) -> String {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let text = quoted(path);
    let existing =
        path.ancestors().find_map(|it| Some((it.canonicalize().ok()?, fs::metadata(it).ok()?.uid())));
    let origin = existing
        .as_ref()
        .and_then(|(it, _)| MountOrigin::of(it, &crate::util::os::about_process("mountinfo")?));
    let remedy = match origin {
        Some(origin) => {
            let outside = |map, id| {
                crate::util::os::about_process(map).and_then(|map| id_outside(&map, id)).unwrap_or(id)
            };
            origin.remedy(&format!("{}:{}", outside("uid_map", user), outside("gid_map", group)))
        }
        None if !path.exists() => {
            return format!(
                "create it with `sudo install -d -o {user} -g {group} {text}`, or pass another --data-dir"
            );
        }
        None => format!(
            "Fix it with `chown -R {user}:{group} {text}`, or for a Docker volume with \
             `docker run --rm -v VOLUME:/data busybox chown -R {user}:{group} /data`, \
             or in Kubernetes with securityContext.fsGroup"
        ),
    };
    let owner = existing.map_or(0, |(_, owner)| owner);
    format!(
        "it belongs to user {owner} and pullgate runs as user {user}. {remedy}; or pass another --data-dir"
    )
}

/// Where a bind mount comes from.
#[derive(Debug, PartialEq, Eq)]
struct MountOrigin {
    /// Within the file system. Where the host has mounted that cannot be seen from a container.
    path: PathBuf,
    device: String,
}

impl MountOrigin {
    /// `None` if `path` is not in a bind mount. `mounts` is in the format of proc_pid_mountinfo(5).
    fn of(path: &Path, mounts: &str) -> Option<Self> {
        let parents = mounts.lines().filter_map(|line| {
            let (mount, file_system) = line.split_once(" - ")?;
            let mut fields = mount.split(' ').skip(3).map(|field| PathBuf::from(unescaped(field)));
            let (root, point) = (fields.next()?, fields.next()?);
            path.starts_with(&point).then_some((root, point, file_system))
        });
        // Of equals the last is taken, which is the one on top.
        let (root, point, file_system) = parents.max_by_key(|(_, point, _)| point.as_os_str().len())?;
        let mut fields = file_system.split(' ').skip(1);
        let (device, options) = (unescaped(fields.next()?), fields.next().unwrap_or_default());
        // On btrfs, the host has mounted a subvolume and not the file system's top.
        let top = options.split(',').find_map(|option| option.strip_prefix("subvol=")).map(unescaped);
        let within = root.strip_prefix(top.as_deref().unwrap_or("/")).ok()?;
        let parts = within.components().chain(path.strip_prefix(&point).ok()?.components());
        (within != Path::new("") && point != Path::new("/"))
            .then(|| Self { path: Path::new("/").join(parts.collect::<PathBuf>()), device })
    }

    fn remedy(&self, owner: &str) -> String {
        let (path, device) = (quoted(&self.path), &self.device);
        let names: Vec<_> = self.path.iter().filter_map(|name| name.to_str()).collect();
        if names.iter().any(|name| name.starts_with("kubernetes.io~")) {
            return format!(
                "It is the pod's volume at {path} on the node. Set securityContext.fsGroup, or chown it to {owner}"
            );
        }
        let volume = names.windows(3).find(|it| it[0] == "volumes" && it[2] == "_data");
        let volume = volume.map_or(String::new(), |it| format!("the volume {}, which is ", it[1]));
        format!(
            "It is mounted from {volume}the host's {path}. On the host, run `sudo chown -R {owner} {path}` \
             (if {device} is not mounted at / there, put its mount point in front of the path)"
        )
    }
}

/// The kernel writes these four as octal.
fn unescaped(field: &str) -> String {
    field.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n").replace(r"\134", r"\")
}

/// For a shell.
fn quoted(path: &Path) -> String {
    let text = path.display().to_string();
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-+@:~".contains(c));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// What a user or group is outside our user namespace, as under rootless Docker or Podman.
fn id_outside(map: &str, id: u32) -> Option<u32> {
    map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        outside.checked_add(id.checked_sub(inside).filter(|&offset| offset < count)?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTS: &str = r"1 0 0:50 / / rw - overlay overlay rw,lowerdir=/l
2 1 8:1 /srv/old /var/lib/registry rw - ext4 /dev/sda1 rw
3 2 8:1 /srv/my\040images /var/lib/registry rw,relatime master:1 - ext4 /dev/sda1 rw
4 1 8:1 /var/lib/docker/volumes/cache/_data /volume rw - ext4 /dev/sda1 rw
5 1 0:30 /@/opt/data /btrfs rw - btrfs /dev/sdb1 rw,subvolid=256,subvol=/@
6 1 0:30 /@home /home rw - btrfs /dev/sdb1 rw,subvolid=257,subvol=/@home
7 1 8:2 / /disk rw - xfs /dev/sda2 rw
8 1 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/data /pod rw - ext4 /dev/sda1 rw";

    #[test]
    fn the_remedy_names_where_a_bind_mount_comes_from() {
        let remedy = |path: &str| MountOrigin::of(Path::new(path), MOUNTS).map(|origin| origin.remedy("1:2"));
        for (path, words) in [
            ("/var/lib/registry", "`sudo chown -R 1:2 '/srv/my images'` (if /dev/sda1 is"),
            ("/volume", "the volume cache"),
            ("/btrfs/below", "1:2 /opt/data/below`"),
            ("/pod", "fsGroup"),
        ] {
            assert!(remedy(path).is_some_and(|it| it.contains(words)), "{:?}", remedy(path));
        }
        assert_eq!(["/var/lib/registry2", "/home/me", "/disk/data"].map(remedy), [None, None, None]);
    }

    #[test]
    fn ids_are_given_as_the_host_knows_them() {
        let rootless = "         0       1000          1\n         1     100000      65536\n";
        assert_eq!([0, 65532, 70000].map(|id| id_outside(rootless, id)), [Some(1000), Some(165_531), None]);
    }
}
