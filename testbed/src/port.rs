use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{Ipv4Addr, UdpSocket};

use tokio::net::TcpSocket;

// Below the range from which the kernel picks, so that no outgoing connection takes a stopped server's port.
const FIRST: u16 = 12_000;
const COUNT: u16 = 10_000;

/// A free loopback TCP port, which no other test, in this process or another, is given until this is dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    // The UDP port of the same number serves as a machine-wide lock that ends with its holder.
    _claim: UdpSocket,
}

impl Port {
    /// Reserves a port.
    pub fn reserve() -> Self {
        first_free(Self::claim)
    }

    /// Reserves a port and the one `distance` above it.
    pub(crate) fn reserve_pair(distance: u16) -> (Self, Self) {
        first_free(|number| Ok((Self::claim(number)?, Self::claim(number + distance)?)))
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }

    fn claim(number: u16) -> io::Result<Self> {
        let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))?;
        bind(number)?;
        Ok(Self { number, _claim: claim })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(formatter)
    }
}

/// Binds without listening, so that a copy of the socket in a half-started child does not keep a server out.
pub(crate) fn bind(port: u16) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    Ok(socket)
}

fn first_free<T>(claim: impl Fn(u16) -> io::Result<T>) -> T {
    let start = RandomState::new().hash_one(()) as u16 % COUNT;
    (0..COUNT)
        .find_map(|step| claim(FIRST + (start + step) % COUNT).ok())
        .expect("a free loopback port")
}
