//! An htpasswd file, with bcrypt hashes.

use std::collections::HashMap;
use std::path::Path;

use anyhow::bail;

use super::text::read_text;
use super::{Loaded, Secret};

/// Above this, one login takes many seconds.
const MAX_COST: u32 = 17;

#[derive(Debug, Default)]
pub struct Users(HashMap<String, Secret>);

impl Users {
    pub fn load(path: &Path) -> Loaded<Self> {
        Self::parse(&read_text(path)?, path)
    }

    pub fn parse(text: &str, path: &Path) -> Loaded<Self> {
        let (mut users, mut warnings) = (HashMap::new(), Vec::new());
        for (line, number) in text
            .lines()
            .map(str::trim)
            .zip(1..)
            .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        {
            // No part of the line is shown: it may be a password.
            let place = format!("{}:{number}", path.display());
            let mut fields = line.split(':').map(str::trim);
            let (Some(user), Some(hash)) = (fields.next().filter(|user| !user.is_empty()), fields.next())
            else {
                bail!("{place}: expected user:hash; make the line with `htpasswd -nB USER`");
            };
            let hash = hash.split_whitespace().next().unwrap_or_default();
            match hash.parse::<bcrypt::HashParts>().map(|parts| parts.get_cost()) {
                Ok(4..=MAX_COST) => {}
                Ok(_) => bail!("{place}: the bcrypt cost must be from 4 to {MAX_COST}"),
                Err(_) => bail!(
                    "{place}: the password is not a bcrypt hash; make the line with `htpasswd -nB USER`"
                ),
            }
            if users.insert(user.to_owned(), Secret::new(hash)).is_some() {
                warnings.push(format!("{place}: this user is on an earlier line too, which is ignored"));
            }
        }
        if users.is_empty() {
            warnings.push(format!("{} has no users, so no password is accepted", path.display()));
        }
        Ok((Self(users), warnings))
    }

    pub fn names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    pub fn hash_of(&self, user: &str) -> Option<&Secret> {
        self.0.get(user)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bcrypt_is_taken_and_no_line_is_ever_shown() {
        let hash = bcrypt::hash("p", 4).unwrap();
        let (users, warnings) =
            Users::parse(&format!("# team\n\n ci : {hash}:comment\n"), Path::new("f")).unwrap();
        assert_eq!((users.hash_of("ci").unwrap().expose(), warnings.len()), (&*hash, 0));
        for line in ["hunter2", "ci:hunter2", "ci:$apr1$hunter2$x", ":hunter2"] {
            let error = Users::parse(&format!("\n{line}"), Path::new("f")).unwrap_err().to_string();
            assert!(error.starts_with("f:2: ") && !error.contains("hunter2"), "{error}");
        }
    }
}
