//! What the policy has seen: where tags have pointed, and what is known of digests.
//!
//! It lies outside the cache, so eviction and `rm` leave it. The file is a log of JSON lines, in which the last
//! line about a name counts. Only `load` and `save` wait for the disk.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::data_dir::DataDir;
use crate::oci::{Digest, ImageName, RemoteName};
use crate::policy::{DigestRecord, Seconds, Sighting, TagHistory, Verdict};
use crate::util::clock::Reading;
use crate::util::files::{Durability, present};

const FORMAT: &str = "pullgate policy record 1";
/// The file is rewritten when it has this many lines more than twice its names.
const SPARE_LINES: usize = 1000;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Line {
    Tag(ImageName, TagHistory),
    Digest(ImageName, DigestRecord, Seconds),
}

#[derive(Default)]
struct Entries {
    /// With the clock's offset when it was last looked at.
    tags: HashMap<ImageName, (TagHistory, Seconds)>,
    /// With the time of its last change.
    digests: HashMap<ImageName, (DigestRecord, Seconds)>,
    unsaved: HashSet<ImageName>,
}

/// A repository's private and public names share their entries, so that making it private makes no tag new.
#[derive(Default)]
pub struct PolicyRecord {
    entries: Mutex<Entries>,
    /// How many lines the file has. `None` if it cannot be appended to.
    lines: Mutex<Option<usize>>,
    had_file: AtomicBool,
    changes: AtomicU64,
}

impl PolicyRecord {
    /// Whether this data directory has been used with a policy before.
    pub fn had_file(&self) -> bool {
        self.had_file.load(SeqCst)
    }

    /// Grows with every change.
    pub fn version(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    pub fn tag_count(&self) -> usize {
        self.entries.lock().tags.len()
    }

    /// Empty if the tag is not recorded.
    pub fn history(&self, tag: &ImageName) -> TagHistory {
        self.change_history(tag, 0, |_| {}).0
    }

    /// The history after `change`, and whether it is recorded. A new one is not, once there are `limit` tags.
    pub fn change_history(
        &self,
        tag: &ImageName,
        limit: usize,
        change: impl FnOnce(&mut TagHistory),
    ) -> (TagHistory, bool) {
        let (tag, clock, mut entries) =
            (ImageName { name: tag.name.in_policy(), ..tag.clone() }, Reading::now(), self.entries.lock());
        let (before, offset) = entries.tags.get(&tag).cloned().unwrap_or_default();
        let mut history = before.clone();
        history.follow_clock(clock.offset - offset, clock.seconds);
        change(&mut history);
        let is_recorded =
            before.current().is_some() || (history.current().is_some() && entries.tags.len() < limit);
        if is_recorded {
            // Once a digest is accepted, its age no longer matters.
            if history.differs_from(&before)
                || (history != before && history.current().is_some_and(|it| !it.accepted))
            {
                entries.unsaved.insert(tag.clone());
                self.changes.fetch_add(1, SeqCst);
            }
            entries.tags.insert(tag, (history.clone(), clock.offset));
        }
        (history, is_recorded)
    }

    pub fn tags_of(&self, name: &RemoteName) -> Vec<ImageName> {
        let name = name.in_policy();
        self.entries.lock().tags.keys().filter(|tag| tag.name == name).cloned().collect()
    }

    /// Leaves out the many tags whose current digest is accepted, and has nothing against it.
    pub fn doubtful_tags(&self, is_denied: impl Fn(&Digest) -> bool) -> Vec<ImageName> {
        let entries = self.entries.lock();
        let is_doubtful = |tag: &ImageName, Sighting { digest, accepted, .. }: &Sighting| {
            let record = entries.digests.get(&ImageName::by_digest(&tag.name, digest));
            !accepted || is_denied(digest) || record.is_some_and(|(record, _)| record.has_refusal())
        };
        let doubtful =
            entries.tags.iter().filter(|(tag, (it, _))| it.current().is_some_and(|it| is_doubtful(tag, it)));
        doubtful.map(|(tag, _)| tag.clone()).collect()
    }

    pub fn digest(&self, name: &RemoteName, digest: &Digest) -> DigestRecord {
        let key = ImageName::by_digest(&name.in_policy(), digest);
        self.entries.lock().digests.get(&key).map(|(record, _)| record.clone()).unwrap_or_default()
    }

    /// Whether anything changed. At `limit` old entries are dropped, since these can be found out again.
    pub fn change_digest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        limit: usize,
        change: impl FnOnce(&mut DigestRecord),
    ) -> bool {
        let (key, mut entries) = (ImageName::by_digest(&name.in_policy(), digest), self.entries.lock());
        let before = entries.digests.get(&key).map(|(record, _)| record.clone()).unwrap_or_default();
        let mut record = before.clone();
        change(&mut record);
        if record == before {
            return false;
        }
        if entries.digests.len() >= limit {
            entries.drop_digests(limit - limit / 8 - 1);
        }
        entries.unsaved.insert(key.clone());
        entries.digests.insert(key, (record, Reading::now().seconds));
        self.changes.fetch_add(1, SeqCst);
        true
    }

    /// A damaged line is skipped.
    pub(super) fn load(&self, dir: &DataDir) -> io::Result<()> {
        let Some(file) = present(File::open(dir.layout.policy_record()))? else { return Ok(()) };
        let (mut entries, offset) = (self.entries.lock(), Reading::now().offset);
        let (mut reader, mut line, mut count, mut is_sound) = (BufReader::new(file), Vec::new(), 0, true);
        while reader.read_until(b'\n', &mut line)? > 0 {
            match serde_json::from_slice(&line) {
                Ok(Line::Tag(tag, history)) => drop(entries.tags.insert(tag, (history, offset))),
                Ok(Line::Digest(image, record, time)) => drop(entries.digests.insert(image, (record, time))),
                Err(_) => is_sound &= line.trim_ascii() == FORMAT.as_bytes(),
            }
            (count, is_sound) = (count + 1, is_sound && line.ends_with(b"\n"));
            line.clear();
        }
        if !is_sound {
            tracing::warn!(file = %dir.layout.policy_record().display(), "skipped damaged lines in the policy's record");
        }
        *self.lines.lock() = is_sound.then_some(count);
        self.had_file.store(true, SeqCst);
        Ok(())
    }

    /// Writes what has changed, and makes the file if there is none. What cannot be written stays in memory.
    pub fn save(&self, dir: &DataDir) {
        let mut lines = self.lines.lock();
        let mut entries = self.entries.lock();
        let unsaved = std::mem::take(&mut entries.unsaved);
        if dir.is_read_only() || (unsaved.is_empty() && lines.is_some()) {
            return;
        }
        let most = 2 * (entries.tags.len() + entries.digests.len()) + SPARE_LINES;
        let appended = lines.map(|count| count + unsaved.len()).filter(|&count| count <= most);
        let changed: Vec<Line> = match appended {
            Some(_) => unsaved.iter().filter_map(|name| entries.line(name)).collect(),
            None => entries
                .tags
                .keys()
                .chain(entries.digests.keys())
                .filter_map(|name| entries.line(name))
                .collect(),
        };
        drop(entries);
        match write(dir, &changed, appended.is_some()) {
            Ok(()) => *lines = appended.or(Some(changed.len())),
            Err(error) => {
                tracing::warn!(%error, "cannot save the policy's record");
                *lines = None;
            }
        }
    }
}

fn write(dir: &DataDir, lines: &[Line], appends: bool) -> io::Result<()> {
    let mut bytes = if appends { Vec::new() } else { format!("{FORMAT}\n").into_bytes() };
    for line in lines {
        serde_json::to_writer(&mut bytes, line)?;
        bytes.push(b'\n');
    }
    if !appends {
        return dir.write_file(&dir.layout.policy_record(), &bytes, Durability::Promised);
    }
    let mut file = File::options().append(true).open(dir.layout.policy_record())?;
    file.write_all(&bytes)?;
    file.sync_data()
}

impl Entries {
    fn line(&self, name: &ImageName) -> Option<Line> {
        let tag = self.tags.get(name).map(|(history, _)| Line::Tag(name.clone(), history.clone()));
        tag.or_else(|| {
            self.digests.get(name).map(|(record, time)| Line::Digest(name.clone(), record.clone(), *time))
        })
    }

    /// Refusals go first, since any client can cause them.
    fn drop_digests(&mut self, left: usize) {
        let rank = |(record, time): &(DigestRecord, Seconds)| {
            let is_signed = matches!(record.signature, Some(Verdict::Signed(_)));
            (is_signed || record.absent || !record.parents.is_empty() || !record.parts.is_empty(), *time)
        };
        let mut names: Vec<_> =
            self.digests.iter().map(|(name, entry)| (rank(entry), name.clone())).collect();
        names.sort_unstable_by_key(|(rank, _)| std::cmp::Reverse(*rank));
        names.iter().skip(left).for_each(|(_, name)| drop(self.digests.remove(name)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::Algorithm;

    const FIXTURE: &str =
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/policy-record-v1/policy-record");

    fn digest(number: usize) -> Digest {
        Digest::of(Algorithm::Sha256, &number.to_be_bytes())
    }

    #[test]
    fn every_field_of_format_1_is_read_and_written_again() {
        for line in std::fs::read_to_string(FIXTURE).unwrap().lines().skip(1) {
            assert_eq!(serde_json::to_string(&serde_json::from_str::<Line>(line).unwrap()).unwrap(), line);
        }
    }

    #[test]
    fn the_file_stays_short_however_often_a_tag_moves() {
        let (directory, tag) = (tempfile::tempdir().unwrap(), "r.test/app:v1".parse().unwrap());
        let (dir, record) = (DataDir::open(directory.path()).unwrap(), PolicyRecord::default());
        for number in 0..SPARE_LINES + 10 {
            record
                .change_history(&tag, 1, |history| history.observe(&digest(number), Reading::now().seconds));
            record.save(&dir);
        }
        assert!(std::fs::read_to_string(dir.layout.policy_record()).unwrap().lines().count() < 20);
        let loaded = PolicyRecord::default();
        loaded.load(&dir).unwrap();
        assert_eq!(loaded.history(&tag).current().unwrap().digest, digest(SPARE_LINES + 9));
    }

    #[test]
    fn a_flood_of_refusals_is_bounded_and_drops_no_good_verdict() {
        let (record, name) = (PolicyRecord::default(), "r.test/app".parse().unwrap());
        for number in 0..100 {
            let verdict =
                if number == 0 { Verdict::Signed("key".into()) } else { Verdict::Unsigned("why".into()) };
            record.change_digest(&name, &digest(number), 16, |it| it.signature = Some(verdict));
        }
        assert!(
            record.entries.lock().digests.len() <= 16 && record.digest(&name, &digest(0)).signature.is_some()
        );
    }
}
