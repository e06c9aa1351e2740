//! The keys of the policy file.

use crate::config::fields::Keys;

const fn keys(names: &'static [&'static str], place: &'static str) -> Keys {
    // With its last entry taken out, `approve` lets nothing through.
    Keys { names, place, may_be_empty: &["approve"], all }
}

fn all() -> &'static [Keys] {
    &[FILE, RULE, SIGNER, USER, RETENTION]
}

pub const FILE: Keys =
    keys(&["images", "deny", "approve", "users", "retention", "trustedRoot"], "at the start of a line");
pub const RULE: Keys =
    keys(&["match", "minAge", "newTags", "frozenTags", "signedBy", "mode"], "in an entry of images");
pub const SIGNER: Keys = keys(&["key", "issuer", "subject"], "in an entry of signedBy");
pub const USER: Keys = keys(&["name", "pull", "push", "delete"], "in an entry of users");
pub const RETENTION: Keys = keys(&["match", "untagged", "keepLast"], "in an entry of retention");
