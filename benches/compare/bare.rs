//! The least that a relay can do with epoll, which shows what the kernel alone costs.
//!
//! Each port leads to one backend. It reads no hello, counts nothing, and has no timers or
//! keepalive. Nor is it fair, so its tails are no floor.

use std::io::{self, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::net::{RecvFlags, SocketFlags, accept_with, recv};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use socket2::{Domain, Socket, Type};

/// The benchmark runs a copy of itself as the relay, with the routes in this variable.
const ROUTES: &str = "BARE_RELAY_ROUTES";

/// A read this large switches to `splice`.
const COPY_SIZE: usize = 32 * 1024;
const PIPE_SIZE: usize = 1 << 20;

/// Where to listen, and where that leads.
type Route = (SocketAddr, SocketAddr);

/// One socket, and the bytes on their way from it to the other.
struct End {
    socket: Socket,
    other: usize,
    is_readable: bool,
    is_ending: bool,
    has_ended: bool,
    unsent: Vec<u8>,
    pipe: Option<Pipe>,
}

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
    held: usize,
}

struct Relay {
    poll: Poll,
    /// By descriptor, which is the token too.
    ends: Vec<Option<End>>,
    buffer: Vec<u8>,
}

pub(crate) fn command(routes: impl Iterator<Item = Route>) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(ROUTES, serde_json::to_string(&routes.collect::<Vec<_>>()).unwrap());
    command
}

pub(crate) fn requested_routes() -> Option<Vec<Route>> {
    Some(serde_json::from_str(&std::env::var(ROUTES).ok()?).unwrap())
}

pub(crate) fn run(routes: &[Route]) -> ! {
    let mut relay =
        Relay { poll: Poll::new().unwrap(), ends: Vec::new(), buffer: vec![0; COPY_SIZE] };
    // The benchmark waits for the first port, so that one opens last.
    let listeners = routes.iter().rev().map(|(front, backend)| (relay.listen(*front), *backend));
    let listeners: Vec<_> = listeners.collect();
    let mut events = Events::with_capacity(64);
    loop {
        // strace interrupts the call when it attaches.
        let _ = relay.poll.poll(&mut events, None);
        for event in &events {
            let Token(token) = event.token();
            if let Some(Some(end)) = relay.ends.get_mut(token) {
                end.is_ending |= event.is_read_closed();
                end.is_readable |= event.is_readable() || end.is_ending;
                relay.advance(token, event.is_writable());
            } else if let Some((listener, backend)) =
                listeners.iter().find(|(listener, _)| token_of(listener) == token)
            {
                while let Ok(client) = accept_with(listener, SocketFlags::NONBLOCK) {
                    relay.dial(client.into(), *backend);
                }
            }
        }
    }
}

impl Relay {
    fn listen(&self, address: SocketAddr) -> Socket {
        let listener = new_socket();
        listener.bind(&address.into()).unwrap();
        listener.listen(4096).unwrap();
        self.register(&listener);
        listener
    }

    fn dial(&mut self, client: Socket, address: SocketAddr) {
        let backend = new_socket();
        // The handshake's last ACK then goes with the first bytes.
        backend.set_tcp_quickack(false).unwrap();
        let _ = backend.connect(&address.into());
        let [client_token, backend_token] = [&client, &backend].map(token_of);
        self.ends.resize_with(self.ends.len().max(client_token.max(backend_token) + 1), || None);
        self.add(client, backend_token);
        self.add(backend, client_token);
    }

    fn add(&mut self, socket: Socket, other: usize) {
        self.register(&socket);
        let token = token_of(&socket);
        self.ends[token] = Some(End {
            socket,
            other,
            is_readable: false,
            is_ending: false,
            has_ended: false,
            unsent: Vec::new(),
            pipe: None,
        });
    }

    fn register(&self, socket: &Socket) {
        let interest = Interest::READABLE | Interest::WRITABLE;
        let source = &mut SourceFd(&socket.as_raw_fd());
        self.poll.registry().register(source, Token(token_of(socket)), interest).unwrap();
    }

    fn advance(&mut self, token: usize, is_writable: bool) {
        let other = self.ends[token].as_ref().unwrap().other;
        let [Some(this), Some(that)] = self.ends.get_disjoint_mut([token, other]).unwrap() else {
            unreachable!("the ends are dropped together")
        };
        let is_open = |result: io::Result<()>| {
            result.map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |()| true)
        };
        let are_open = is_open(this.pump(that, &mut self.buffer))
            && (!is_writable || is_open(that.pump(this, &mut self.buffer)));
        if !are_open {
            self.ends[token] = None;
            self.ends[other] = None;
        }
    }
}

impl End {
    /// Moves bytes until a socket would block. The end of both streams is an error.
    fn pump(&mut self, other: &Self, buffer: &mut [u8]) -> io::Result<()> {
        let mut sink = &other.socket;
        loop {
            while !self.unsent.is_empty() {
                self.unsent = self.unsent.split_off(sink.write(&self.unsent)?);
            }
            while let Some(pipe) = self.pipe.as_mut().filter(|pipe| pipe.held > 0) {
                pipe.held -=
                    splice(&pipe.reader, None, sink, None, pipe.held, SpliceFlags::NONBLOCK)?;
            }
            if !std::mem::take(&mut self.is_readable) || self.has_ended {
                return Ok(());
            }
            let length = match &mut self.pipe {
                Some(pipe) => pipe.fill(&self.socket)?,
                None => self.copy(sink, buffer)?,
            };
            self.has_ended = length == 0;
            if self.has_ended && other.has_ended {
                return Err(io::ErrorKind::UnexpectedEof.into());
            } else if self.has_ended {
                return sink.shutdown(Shutdown::Write);
            }
            // A short read has emptied the socket.
            self.is_readable = self.pipe.is_some() || length == COPY_SIZE || self.is_ending;
        }
    }

    fn copy(&mut self, mut sink: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
        let (length, _) = recv(&self.socket, &mut *buffer, RecvFlags::empty())?;
        if length > 0 {
            // An error comes again with the rest.
            let sent = sink.write(&buffer[..length]).unwrap_or(0);
            self.unsent = buffer[sent..length].to_vec();
        }
        if length == COPY_SIZE {
            self.pipe = Pipe::open().ok();
        }
        Ok(length)
    }
}

impl Pipe {
    fn open() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::NONBLOCK)?;
        fcntl_setpipe_size(&writer, PIPE_SIZE)?;
        Ok(Self { reader, writer, held: 0 })
    }

    fn fill(&mut self, source: &Socket) -> io::Result<usize> {
        self.held = splice(source, None, &self.writer, None, PIPE_SIZE, SpliceFlags::NONBLOCK)?;
        Ok(self.held)
    }
}

fn new_socket() -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
    socket.set_tcp_nodelay(true).unwrap();
    socket
}

fn token_of(socket: &Socket) -> usize {
    socket.as_raw_fd() as usize
}
