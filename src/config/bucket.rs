//! The flags that name a bucket.

use std::fmt;
use std::str::FromStr;

use super::Size;

#[derive(Clone, Debug, clap::Args)]
pub struct BucketFlags {
    /// Share all content with other replicas through s3://NAME[/PREFIX], reached as the AWS_* variables say
    #[arg(long, value_name = "URL", value_parser = Unquoted)]
    pub bucket: Option<BucketAddress>,
    /// Bound on cached bytes in the bucket [default: 100GiB; without a server, evict nothing]
    #[arg(long, value_name = "SIZE")]
    pub bucket_size: Option<Size>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketAddress {
    pub name: String,
    /// Empty, or ends with a slash.
    pub prefix: String,
}

impl FromStr for BucketAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let form = "write it as s3://NAME or s3://NAME/PREFIX; the server's address goes in AWS_ENDPOINT_URL";
        let rest = text.trim().strip_prefix("s3://").ok_or(form)?;
        let mut segments = rest.trim_end_matches('/').split('/');
        let is_plain = |segment: &str| {
            segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
                && !matches!(segment, "" | "." | "..")
        };
        let name = segments.next().filter(|name| is_plain(name)).ok_or(form)?;
        let prefix: Option<String> = segments.map(|it| is_plain(it).then(|| format!("{it}/"))).collect();
        let prefix =
            prefix.ok_or("a prefix has only letters, digits, '.', '_' and '-', between single slashes")?;
        Ok(Self { name: name.into(), prefix })
    }
}

impl fmt::Display for BucketAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("s3://{}/{}", self.name, self.prefix).trim_end_matches('/'))
    }
}

/// clap's own message would quote a URL with keys in it.
#[derive(Clone)]
struct Unquoted;

impl clap::builder::TypedValueParser for Unquoted {
    type Value = BucketAddress;

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        text: &std::ffi::OsStr,
    ) -> Result<Self::Value, clap::Error> {
        let invalid = |why| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("invalid --bucket: {why}\n"))
        };
        text.to_string_lossy().parse().map_err(invalid)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_address_is_a_name_and_a_plain_prefix() {
        let parse = |text: &str| text.parse::<BucketAddress>().map(|it| (it.name, it.prefix)).ok();
        assert_eq!(parse("s3://images"), Some(("images".into(), String::new())));
        assert_eq!(parse(" s3://images/site/a/\n"), Some(("images".into(), "site/a/".into())));
        for bad in
            ["images", "s3://", "s3:///a", "https://s3.test/a", "s3://k:s@a", "s3://a/../b", "s3://a//b"]
        {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }

    proptest! {
        #[test]
        fn an_accepted_address_reads_back_and_makes_valid_keys(text in "s3://[a-c./_ %é]{0,12}") {
            if let Ok(address) = text.parse::<BucketAddress>() {
                prop_assert_eq!(&address.to_string().parse::<BucketAddress>().unwrap(), &address);
                let key = address.prefix + "format";
                prop_assert!(object_store::path::Path::parse(key).is_ok());
            }
        }
    }
}
