//! The fields of a certificate that webpki does not show: its dates and name, and all of a version 1 one.

use std::ops::RangeInclusive;

use time::{Date, Month};

const BIT_STRING: u8 = 0x03;
const INTEGER: u8 = 0x02;
const OBJECT_ID: u8 = 0x06;
const UTC_TIME: u8 = 0x17;
const GENERALIZED_TIME: u8 = 0x18;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const COMMON_NAME: &[u8] = &[0x55, 4, 3];
const VERSION: u8 = 0xa0;

pub struct Certificate<'a> {
    /// It has no version, and so no extensions.
    pub is_version_1: bool,
    pub issuer: &'a [u8],
    subject: &'a [u8],
    /// In seconds since 1970.
    pub validity: RangeInclusive<i64>,
    pub key: PublicKey<'a>,
    /// The bytes that the issuer signed.
    pub signed: &'a [u8],
    pub signature_algorithm: &'a [u8],
    pub signature: &'a [u8],
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let mut outer = DerReader(DerReader(der).last(SEQUENCE)?);
        let start = outer.0;
        let mut fields = DerReader(outer.next(SEQUENCE)?);
        let signed = &start[..start.len() - outer.0.len()];
        let (signature_algorithm, signature) = (outer.next(SEQUENCE)?, outer.last_bits()?);

        let is_version_1 = fields.next(VERSION).is_none();
        fields.next(INTEGER)?;
        fields.next(SEQUENCE).filter(|&inner| inner == signature_algorithm)?;
        let (issuer, mut dates) = (fields.next(SEQUENCE)?, DerReader(fields.next(SEQUENCE)?));
        let validity = dates.time()?..=dates.time()?;
        let subject = fields.next(SEQUENCE)?;
        let key = PublicKey::parse(fields.next(SEQUENCE)?)?;
        (!is_version_1 || fields.0.is_empty()).then_some(Self {
            is_version_1,
            issuer,
            subject,
            validity,
            key,
            signed,
            signature_algorithm,
            signature,
        })
    }

    /// The last, which is the most specific.
    fn common_name(&self) -> Option<String> {
        let (mut names, mut found) = (DerReader(self.subject), None);
        while let Some(mut attributes) = names.next(SET).map(DerReader) {
            while let Some(mut attribute) = attributes.next(SEQUENCE).map(DerReader) {
                if attribute.next(OBJECT_ID)? == COMMON_NAME {
                    found = attribute.next(*attribute.0.first()?);
                }
            }
        }
        Some(String::from_utf8_lossy(found?).into_owned()).filter(|name| !name.is_empty())
    }
}

/// Whose certificate it is: its common name, or else its first DNS name, or else its fingerprint.
pub fn name_in(der: &rustls::pki_types::CertificateDer<'_>) -> String {
    let dns_name = || Some(webpki::EndEntityCert::try_from(der).ok()?.valid_dns_names().next()?.to_owned());
    let name = Certificate::parse(der).and_then(|it| it.common_name()).or_else(dns_name);
    name.unwrap_or_else(|| crate::oci::Digest::of(crate::oci::Algorithm::Sha256, der).to_string())
}

pub struct PublicKey<'a> {
    pub algorithm: &'a [u8],
    pub bytes: &'a [u8],
}

impl<'a> PublicKey<'a> {
    /// From the contents of a `SubjectPublicKeyInfo`.
    pub fn parse(contents: &'a [u8]) -> Option<Self> {
        let mut fields = DerReader(contents);
        let algorithm = fields.next(SEQUENCE)?;
        DerReader(algorithm).next(OBJECT_ID)?;
        Some(Self { algorithm, bytes: fields.last_bits()? })
    }
}

/// DER values, one after another.
struct DerReader<'a>(&'a [u8]);

impl<'a> DerReader<'a> {
    /// The contents of the next value. Nothing is taken unless it has this tag.
    fn next(&mut self, tag: u8) -> Option<&'a [u8]> {
        let (length, rest) = match self.0.strip_prefix(&[tag])? {
            [length @ 0..=0x7f, rest @ ..] => (u16::from(*length), rest),
            [0x81, length, rest @ ..] => (u16::from(*length), rest),
            [0x82, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]), rest),
            _ => return None,
        };
        let contents;
        (contents, self.0) = rest.split_at_checked(length.into())?;
        Some(contents)
    }

    fn last(&mut self, tag: u8) -> Option<&'a [u8]> {
        self.next(tag).filter(|_| self.0.is_empty())
    }

    fn last_bits(&mut self) -> Option<&'a [u8]> {
        self.last(BIT_STRING)?.strip_prefix(&[0])
    }

    fn time(&mut self) -> Option<i64> {
        let text = self.next(UTC_TIME).or_else(|| self.next(GENERALIZED_TIME))?.strip_suffix(b"Z")?;
        let pair = |digits: &[u8]| match digits {
            [tens @ b'0'..=b'9', ones @ b'0'..=b'9'] => Some((tens - b'0') * 10 + (ones - b'0')),
            _ => None,
        };
        let pairs: Vec<u8> = text.chunks(2).map(pair).collect::<Option<_>>()?;
        let (century, &[year, month, day, hour, minute, second]) = pairs.split_last_chunk()?;
        let century = match century {
            [] if year < 50 => 20,
            [] => 19,
            [century] => i32::from(*century),
            _ => return None,
        };
        let date =
            Date::from_calendar_date(century * 100 + i32::from(year), Month::try_from(month).ok()?, day);
        Some(date.ok()?.with_hms(hour, minute, second).ok()?.assume_utc().unix_timestamp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn certificate(years: [i32; 2]) -> (Vec<u8>, RangeInclusive<i64>) {
        let mut parameters = rcgen::CertificateParams::default();
        let [from, to] = years.map(|year| rcgen::date_time_ymd(year, 2, 28) + time::Duration::seconds(3723));
        (parameters.not_before, parameters.not_after) = (from, to);
        let certificate = parameters.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap();
        (certificate.der().to_vec(), from.unix_timestamp()..=to.unix_timestamp())
    }

    #[test]
    fn dates_are_read_in_both_forms() {
        for years in [[1969, 1990], [2000, 2049], [2050, 9999]] {
            let (der, validity) = certificate(years);
            let parsed = Certificate::parse(&der).unwrap();
            assert_eq!((parsed.validity, parsed.is_version_1), (validity, false));
        }
    }

    #[test]
    fn a_certificate_is_named_by_its_common_name_or_dns_name_or_fingerprint() {
        let name = |common_name: Option<&str>, dns_names: &[String]| {
            let mut parameters = rcgen::CertificateParams::new(dns_names).unwrap();
            parameters.distinguished_name = rcgen::DistinguishedName::new();
            parameters.distinguished_name.push(rcgen::DnType::OrganizationName, "system:nodes");
            common_name.inspect(|name| parameters.distinguished_name.push(rcgen::DnType::CommonName, *name));
            name_in(parameters.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().der())
        };
        assert_eq!(name(Some("system:node:a"), &["a.test".into()]), "system:node:a");
        assert_eq!(name(None, &["a.test".into()]), "a.test");
        assert!(name(None, &[]).starts_with("sha256:"));
    }

    #[test]
    fn no_cut_is_accepted_and_no_changed_byte_panics() {
        let (der, _) = certificate([2020, 2060]);
        for index in 0..der.len() {
            assert!(Certificate::parse(&der[..index]).is_none());
            for byte in [0, 0x30, 0x7f, 0x81, 0x82, 0xff] {
                Certificate::parse(&[&der[..index], &[byte], &der[index + 1..]].concat());
            }
        }
    }
}
