//! A TCP hop in front of a real server, so that one test can lose a server that the others go on using, or
//! have it far away.

mod line;
mod proxy;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use self::line::Line;
use crate::{eventually, expect};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Open,
    Stalled,
    Cut,
}

#[derive(Clone)]
struct State {
    mode: Mode,
    /// Each connection goes to the first that takes it. With none, this is an HTTP CONNECT proxy for loopback ports.
    targets: Vec<u16>,
    /// Connections from an earlier epoch are closed.
    epoch: usize,
    /// Connections with a lower number carry nothing any more, and are not closed either.
    first_audible: usize,
    /// What new connections travel over. `None` for loopback as it is.
    line: Option<Arc<Line>>,
}

pub struct Relay {
    pub port: u16,
    state: watch::Sender<State>,
    connections: Arc<AtomicUsize>,
    _task: JoinSet<()>,
}

impl Relay {
    pub async fn to(port: u16) -> Self {
        Self::at("127.0.0.1:0", port).await
    }

    /// A relay that delays every byte by half of `round_trip`, in each direction.
    pub async fn distant(port: u16, round_trip: Duration) -> Self {
        let relay = Self::to(port).await;
        relay.set_line(round_trip, None);
        relay
    }

    pub async fn at(address: &str, port: u16) -> Self {
        Self::start(address, vec![port]).await
    }

    /// Speaks HTTP CONNECT and SOCKS5, takes any host to mean loopback, and wants the credentials `user:secret`.
    pub async fn connect_proxy() -> Self {
        Self::start("127.0.0.1:0", Vec::new()).await
    }

    async fn start(address: &str, targets: Vec<u16>) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let (state, connections) = (
            watch::Sender::new(State { mode: Mode::Open, targets, epoch: 0, first_audible: 0, line: None }),
            Arc::<AtomicUsize>::default(),
        );
        let (port, watched, count, mut task) =
            (listener.local_addr().unwrap().port(), state.subscribe(), connections.clone(), JoinSet::new());
        task.spawn(async move {
            let mut open = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                open.spawn(carry(socket, count.fetch_add(1, Relaxed), watched.clone()));
            }
        });
        Self { port, state, connections, _task: task }
    }

    /// Gives new connections a round trip, and a bandwidth in each direction that they all share.
    pub fn set_line(&self, round_trip: Duration, bytes_per_second: Option<u32>) {
        self.state.send_modify(|state| state.line = Some(Arc::new(Line::new(round_trip, bytes_per_second))));
    }

    /// How many connections have ever been made.
    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    /// Waits for the next attempt to connect, which a cut relay counts too.
    pub async fn until_dialled(&self) {
        let before = self.connections();
        eventually("a new connection", async || expect(self.connections() > before, before)).await;
    }

    /// Holds all bytes, like a frozen server or a route that drops packets.
    pub fn stall(&self) {
        self.state.send_modify(|state| state.mode = Mode::Stalled);
    }

    /// Holds the bytes of the open connections for good, like a NAT that has forgotten them. New ones work.
    pub fn silence(&self) {
        self.state.send_modify(|state| state.first_audible = self.connections());
    }

    /// Closes all connections, and new ones as they come.
    pub fn cut(&self) {
        self.state.send_modify(|state| (state.mode, state.epoch) = (Mode::Cut, state.epoch + 1));
    }

    /// Closes the open connections only.
    pub fn reset(&self) {
        self.state.send_modify(|state| state.epoch += 1);
    }

    /// Closes the open connections, and sends new ones to another port.
    pub fn redirect(&self, port: u16) {
        self.state.send_modify(|state| (state.targets, state.epoch) = (vec![port], state.epoch + 1));
    }

    /// Adds a port for when the others refuse, as a load balancer would.
    pub fn also(&self, port: u16) {
        self.state.send_modify(|state| state.targets.push(port));
    }

    /// Makes the first port the last.
    pub fn rotate(&self) {
        self.state.send_modify(|state| state.targets.rotate_left(1));
    }

    pub fn restore(&self) {
        self.state.send_modify(|state| state.mode = Mode::Open);
    }
}

async fn carry(mut near: TcpStream, number: usize, mut state: watch::Receiver<State>) -> std::io::Result<()> {
    let State { mut targets, epoch, line, .. } = state.borrow().clone();
    let mut copy = std::pin::pin!(async {
        if targets.is_empty() {
            targets.push(proxy::accept(&mut near).await?);
        }
        let addresses: Vec<_> =
            targets.iter().map(|&port| std::net::SocketAddr::from(([127, 0, 0, 1], port))).collect();
        let mut far = TcpStream::connect(&addresses[..]).await?;
        near.set_nodelay(true).and_then(|()| far.set_nodelay(true))?;
        match line {
            Some(line) => line.carry(&mut near, &mut far).await,
            None => copy_bidirectional(&mut near, &mut far).await.map(drop),
        }
    });
    loop {
        let now = state.borrow_and_update().clone();
        if now.mode == Mode::Cut || now.epoch != epoch {
            return Ok(());
        }
        tokio::select! {
            biased;
            changed = state.changed() => changed.map_err(std::io::Error::other)?,
            ended = &mut copy, if now.mode == Mode::Open && number >= now.first_audible => return ended,
        }
    }
}
