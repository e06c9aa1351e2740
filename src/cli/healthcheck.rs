//! `pullgate healthcheck`, for an image that has no other program in it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::config::ListenFlags;

const TIME_LIMIT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    listen: ListenFlags,
}

pub fn run(args: &Args) -> Result<()> {
    let address = args.listen.addresses()?.first().context("there is no address to check")?.reachable();
    let status = status_line(address).with_context(|| format!("no answer from {address}"))?;
    ensure!(status == *b"HTTP/1.1 200", "{address} answered {:?}", String::from_utf8_lossy(&status));
    Ok(())
}

fn status_line(address: SocketAddr) -> std::io::Result<[u8; 12]> {
    let mut stream = TcpStream::connect_timeout(&address, TIME_LIMIT)?;
    stream.set_read_timeout(Some(TIME_LIMIT))?;
    stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
    let mut status = [0; 12];
    stream.read_exact(&mut status).map(|()| status)
}
