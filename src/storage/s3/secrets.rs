//! The keys that replicas must have in common. The first replica's become everyone's.

use serde::{Deserialize, Serialize};

use super::client::{Client, seal};
use super::layout::SECRETS;
use super::{BucketError, Result};

/// One of them, by its name in the bucket.
#[derive(Clone, Copy)]
pub enum SharedKey {
    TokenKey,
    Authority,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    value: String,
}

impl SharedKey {
    fn name(self) -> &'static str {
        match self {
            Self::TokenKey => "token-key",
            Self::Authority => "authority",
        }
    }
}

impl Client {
    /// The value that all replicas use, which is `own` if the bucket had none.
    pub async fn agree_on(&self, secret: SharedKey, own: &str) -> Result<String> {
        let key = format!("{SECRETS}/{}", secret.name());
        let mut found = self.read_sealed::<Stored>(&key).await?;
        if found.is_none() {
            self.replace(&key, None, seal(&Stored { value: own.into() })?).await?;
            found = self.read_sealed(&key).await?;
        }
        found.and_then(|(stored, _)| stored).map(|stored| stored.value).ok_or(BucketError::Damaged(key))
    }
}
