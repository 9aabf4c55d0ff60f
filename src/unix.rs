//! Unix sockets, by path or abstract name.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use rustix::fs::Mode;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{UnixListener, UnixStream};

use crate::config::UnixAddress;

/// A socket file is private to its user from its first moment. A stale one is replaced.
pub(crate) fn listen(address: &UnixAddress) -> io::Result<UnixListener> {
    if let UnixAddress::Path(path) = address
        && let Ok(file) = std::fs::symlink_metadata(path)
    {
        if !file.file_type().is_socket() {
            return Err(io::Error::new(ErrorKind::AlreadyExists, "it exists and is not a socket"));
        }
        if connect(address)?.is_none() {
            std::fs::remove_file(path)?;
        }
    }
    let socket = stream()?;
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(&socket_address(address)?)?;
    socket.listen(128)?;
    UnixListener::from_std(socket.into())
}

/// `None` if nobody listens there.
pub(crate) fn connect(address: &UnixAddress) -> io::Result<Option<UnixStream>> {
    let socket = stream()?;
    match socket.connect(&socket_address(address)?) {
        Ok(()) => UnixStream::from_std(socket.into()).map(Some),
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn stream() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

fn socket_address(address: &UnixAddress) -> io::Result<SockAddr> {
    SockAddr::unix(match address {
        UnixAddress::Path(path) => path.clone(),
        UnixAddress::Abstract(name) => PathBuf::from(format!("\0{name}")),
    })
}
