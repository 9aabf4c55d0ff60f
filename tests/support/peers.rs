//! Plain TCP backends and clients.

use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use super::{private_loopback, with_timeout};

/// A backend whose connections the test handles itself.
pub(crate) struct Backend {
    pub(crate) address: SocketAddr,
    listener: TcpListener,
}

impl Backend {
    pub(crate) fn new() -> Self {
        Self::at((private_loopback(), 0).into())
    }

    pub(crate) fn at(address: SocketAddr) -> Self {
        Self::bind(address, false)
    }

    /// Another like it can listen there at once, though a dropped backend closes a little later.
    pub(crate) fn restartable_at(address: SocketAddr) -> Self {
        Self::bind(address, true)
    }

    fn bind(address: SocketAddr, reuse_port: bool) -> Self {
        let socket =
            if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.set_reuseport(reuse_port).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.bind(address).unwrap();
        let listener = socket.listen(4096).unwrap();
        Self { address: listener.local_addr().unwrap(), listener }
    }

    pub(crate) fn with_segment_size(self, bytes: u32) -> Self {
        socket2::SockRef::from(&self.listener).set_tcp_mss(bytes).unwrap();
        self
    }

    pub(crate) async fn accept_expecting(&self, opening: &[u8]) -> TcpStream {
        let mut stream =
            with_timeout("a connection at the backend", self.listener.accept()).await.unwrap().0;
        expect(&mut stream, opening).await;
        stream
    }

    pub(crate) fn serve<F>(self, handle: impl Fn(TcpStream) -> F + Send + 'static) -> RunningBackend
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = self.listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(handle(stream));
            }
        });
        RunningBackend { address: self.address, task }
    }

    pub(crate) fn echo(self) -> RunningBackend {
        self.serve(async |mut stream: TcpStream| {
            let (mut reader, mut writer) = stream.split();
            tokio::io::copy(&mut reader, &mut writer).await
        })
    }
}

/// Dropping it closes the listener and every connection.
pub(crate) struct RunningBackend {
    pub(crate) address: SocketAddr,
    task: JoinHandle<()>,
}

impl Drop for RunningBackend {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// An address that refuses connections.
pub(crate) fn refusing() -> SocketAddr {
    (private_loopback(), 29999).into()
}

/// An address that answers no SYN, because its accept queue is full.
pub(crate) struct BlackHole {
    pub(crate) address: SocketAddr,
    listener: Socket,
    _filler: std::net::TcpStream,
}

impl BlackHole {
    pub(crate) fn new() -> Self {
        let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        listener.bind(&refusing().into()).unwrap();
        listener.listen(0).unwrap();
        let address = listener.local_addr().unwrap().as_socket().unwrap();
        Self { address, listener, _filler: std::net::TcpStream::connect(address).unwrap() }
    }

    pub(crate) fn recover(self) -> Backend {
        self.listener.listen(128).unwrap();
        // This takes the filler out of the queue.
        self.listener.accept().unwrap();
        self.listener.set_nonblocking(true).unwrap();
        Backend {
            address: self.address,
            listener: TcpListener::from_std(self.listener.into()).unwrap(),
        }
    }
}

pub(crate) async fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

/// `source` is an IPv4 loopback address.
pub(crate) async fn connect_from(source: &str, address: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((source.parse::<Ipv4Addr>().unwrap(), 0).into()).unwrap();
    socket.connect(address).await.unwrap()
}

pub(crate) async fn expect(stream: &mut TcpStream, expected: &[u8]) {
    let mut bytes = vec![0; expected.len()];
    with_timeout("bytes", stream.read_exact(&mut bytes)).await.unwrap();
    assert!(bytes == expected, "other bytes came: {:?}", &bytes[..bytes.len().min(64)]);
}

pub(crate) async fn expect_fin(stream: &mut TcpStream) {
    assert_eq!(with_timeout("a FIN", stream.read(&mut [0])).await.unwrap(), 0);
}

/// Expects a FIN or a reset, with no byte before it.
pub(crate) async fn expect_closed(stream: &mut TcpStream) {
    assert_eq!(with_timeout("a close", stream.read(&mut [0])).await.unwrap_or(0), 0);
}

/// The TLS alert `unrecognized_name`.
pub(crate) const UNRECOGNIZED_NAME: &[u8] = &[21, 3, 3, 0, 2, 2, 112];

/// Expects that alert, and then the close.
pub(crate) async fn expect_unrecognized(stream: &mut TcpStream) {
    expect(stream, UNRECOGNIZED_NAME).await;
    expect_closed(stream).await;
}

pub(crate) async fn ping(echoed: &mut TcpStream) {
    echoed.write_all(b"ping").await.unwrap();
    expect(echoed, b"ping").await;
}

pub(crate) fn reset(stream: TcpStream) {
    stream.set_zero_linger().unwrap();
}

/// Writes until every buffer on the path is full, and returns what was written.
pub(crate) async fn fill(stream: &mut TcpStream) -> Vec<u8> {
    let mut chunk = vec![0; 64 * 1024];
    let mut written = Vec::new();
    fastrand::fill(&mut chunk);
    // A write that stays blocked this long has met back-pressure. If it was only slow, the test
    // goes on with fewer bytes in flight, and is still valid.
    let blocked = std::time::Duration::from_millis(200);
    while let Ok(length) = tokio::time::timeout(blocked, stream.write(&chunk)).await {
        written.extend(&chunk[..length.unwrap()]);
        assert!(written.len() < 256 << 20, "there is no back-pressure");
    }
    written
}
