//! The keys of the format, and what to say about others.

pub const FILE: [&str; 3] = ["mirrors", "configs", "auths"];
pub const MIRROR: [&str; 2] = ["endpoint", "rewrite"];
pub const CONFIG: [&str; 2] = ["auth", "tls"];
pub const AUTH: [&str; 5] = ["username", "password", "auth", "identity_token", "identitytoken"];
pub const TLS: [&str; 4] = ["ca_file", "cert_file", "key_file", "insecure_skip_verify"];

/// Where a key of the format belongs.
pub fn parent_of(key: &str) -> Option<&'static str> {
    let levels: [(&[&str], _); 5] = [
        (&FILE, "at the start of a line"),
        (&MIRROR, "under mirrors.<registry>"),
        (&CONFIG, "under configs.<host>"),
        (&AUTH, "under configs.<host>.auth"),
        (&TLS, "under configs.<host>.tls"),
    ];
    levels.into_iter().find(|(keys, _)| keys.contains(&key)).map(|(_, parent)| parent)
}
