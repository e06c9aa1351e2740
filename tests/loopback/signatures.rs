//! `signedBy`, with signatures that the testkit makes. `tests/clients` checks those against the real cosign.

mod bad_input;
mod exemptions;
mod imports;
mod keyless;
mod keys;
mod support;
mod verdicts;
