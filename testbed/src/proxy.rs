use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Weak, mpsc as blocking};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use crate::port::{self, Port};
use crate::wait::wait_until;

/// How much of the start, and of the end, of what a client has sent is kept for matching.
const REMEMBERED: usize = 256 * 1024;

/// A loopback TCP proxy that injects network faults. It runs on a thread of its own.
#[derive(Debug)]
pub struct Proxy {
    /// `None` only while dropping.
    runtime: Option<Runtime>,
    acceptor: Mutex<Option<Acceptor>>,
    network: Arc<Mutex<Network>>,
    target: u16,
    port: Port,
}

#[derive(Debug)]
struct Acceptor {
    task: JoinHandle<()>,
    /// Disconnects once the listening socket is closed.
    closed: blocking::Receiver<()>,
}

#[derive(Debug, Default)]
struct Network {
    links: Vec<Weak<Link>>,
    new_links: Flow,
    delay: Duration,
    throttle: Option<Throttle>,
    /// Pairs of equal length: what the server says, and what the client gets in its place.
    replacements: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Direction {
    ToServer,
    ToClient,
}

/// A slow link, which all connections share.
#[derive(Debug)]
struct Throttle {
    bytes_per_second: u32,
    /// For each direction, when the link will have carried all that it was given.
    free_at: [Instant; 2],
}

impl Throttle {
    /// Gives the link `length` bytes, and returns when they will have passed.
    fn carry(&mut self, direction: Direction, length: usize) -> Instant {
        let free_at = &mut self.free_at[direction as usize];
        // Timers are late by a few milliseconds, which would otherwise make the link slower.
        let start = (*free_at).max(Instant::now() - Duration::from_millis(20));
        *free_at = start + Duration::from_secs(length as u64) / self.bytes_per_second;
        *free_at
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Flow {
    #[default]
    Open,
    Silent,
    Cut,
}

impl Proxy {
    /// Starts a proxy to the loopback port `target`.
    pub fn start(target: u16) -> Self {
        let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let proxy = Self {
            runtime: Some(runtime.expect("start the proxy's runtime")),
            acceptor: Mutex::default(),
            network: Arc::default(),
            target,
            port: Port::reserve(),
        };
        proxy.heal();
        proxy
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.links().len()
    }

    /// Closes every open connection. New ones still work.
    pub fn cut(&self) {
        self.set_flow(Flow::Cut, |_| true);
    }

    /// How many open connections there are whose client has sent `marker`.
    pub fn connections_matching(&self, marker: impl AsRef<[u8]>) -> usize {
        self.links().iter().filter(|link| link.has_sent(marker.as_ref())).count()
    }

    /// Closes the open connections whose client has sent `marker`, and returns their number.
    pub fn cut_matching(&self, marker: impl AsRef<[u8]>) -> usize {
        self.set_flow(Flow::Cut, |link| link.has_sent(marker.as_ref()))
    }

    /// Refuses new connections until healed. Open ones still work: [`cut`](Self::cut) them next for an outage.
    pub fn refuse(&self) {
        if let Some(acceptor) = self.acceptor.lock().take() {
            acceptor.task.abort();
            let _ = acceptor.closed.recv();
        }
    }

    /// Passes nothing on any connection, open or new, until healed: no bytes, and no close.
    pub fn silence(&self) {
        self.network.lock().new_links = Flow::Silent;
        self.silence_open();
    }

    /// Silences the connections that are open now, and returns their number. New ones still work.
    pub fn silence_open(&self) -> usize {
        self.set_flow(Flow::Silent, |_| true)
    }

    /// Silences the open connections whose client has sent `marker`, and returns their number. New ones still work.
    ///
    /// The first and the last 256 KiB that each client sent are searched.
    pub fn silence_matching(&self, marker: impl AsRef<[u8]>) -> usize {
        self.set_flow(Flow::Silent, |link| link.has_sent(marker.as_ref()))
    }

    /// Delays all bytes by `delay` in each direction, until healed.
    pub fn delay(&self, delay: Duration) {
        self.network.lock().delay = delay;
    }

    /// Passes at most `bytes_per_second` in each direction, over all connections together, until healed.
    pub fn throttle(&self, bytes_per_second: u32) {
        assert!(bytes_per_second > 0, "use `silence` for a link that passes nothing");
        self.network.lock().throttle =
            Some(Throttle { bytes_per_second, free_at: [Instant::now(); 2] });
    }

    /// Gives clients `to` wherever one read from the server holds `from`, which is as long.
    pub(crate) fn replace_in_replies(&self, from: String, to: String) {
        assert_eq!(from.len(), to.len());
        self.network.lock().replacements.push((from.into(), to.into()));
    }

    /// Ends every fault. Silenced connections deliver what they held back, as TCP does after a partition.
    pub fn heal(&self) {
        self.network.lock().new_links = Flow::Open;
        self.network.lock().throttle = None;
        self.delay(Duration::ZERO);
        self.set_flow(Flow::Open, |_| true);
        self.acceptor.lock().get_or_insert_with(|| self.listen());
    }

    fn links(&self) -> Vec<Arc<Link>> {
        self.network.lock().links.iter().filter_map(Weak::upgrade).collect()
    }

    fn set_flow(&self, flow: Flow, chosen: impl Fn(&Link) -> bool) -> usize {
        let mut links = self.links();
        links.retain(|link| *link.flow.borrow() != Flow::Cut && chosen(link));
        for link in &links {
            link.flow.send_replace(flow);
        }
        links.len()
    }

    fn listen(&self) -> Acceptor {
        let runtime = self.runtime.as_ref().expect("a runtime");
        let _context = runtime.enter();
        // A child that another thread is starting holds a copy of the last listener for a moment.
        let mut listener = None;
        wait_until("the proxy's port to be free", || {
            listener = port::bind(self.port()).and_then(|socket| socket.listen(1024)).ok();
            listener.is_some()
        });
        let accepting =
            accept(listener.expect("a listener"), self.target, Arc::clone(&self.network));
        let (open, closed) = blocking::channel();
        let task = runtime.spawn(async move {
            let _open = open;
            accepting.await;
        });
        Acceptor { task, closed }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.refuse();
        // Dropping a runtime the plain way panics inside an async test.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

async fn accept(listener: TcpListener, target: u16, network: Arc<Mutex<Network>>) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::task::yield_now().await;
            continue;
        };
        let mut state = network.lock();
        let flow = watch::Sender::new(state.new_links);
        let link = Arc::new(Link { flow, sent: Mutex::default(), network: Arc::clone(&network) });
        state.links.retain(|link| link.strong_count() > 0);
        state.links.push(Arc::downgrade(&link));
        tokio::spawn(async move {
            tokio::select! {
                () = link.until(Flow::Cut) => {}
                _ = link.relay(client, target) => {}
            }
        });
    }
}

/// One client's connection.
#[derive(Debug)]
struct Link {
    flow: watch::Sender<Flow>,
    sent: Mutex<Vec<u8>>,
    network: Arc<Mutex<Network>>,
}

impl Link {
    fn has_sent(&self, marker: &[u8]) -> bool {
        self.sent.lock().windows(marker.len()).any(|bytes| bytes == marker)
    }

    async fn until(&self, flow: Flow) {
        let _ = self.flow.subscribe().wait_for(|current| *current == flow).await;
    }

    async fn relay(&self, mut client: TcpStream, target: u16) -> io::Result<()> {
        self.until(Flow::Open).await;
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        let (up, down) = tokio::join!(
            self.pump(from_client, to_server, Direction::ToServer),
            self.pump(from_server, to_client, Direction::ToClient)
        );
        up.and(down)
    }

    /// Reads ahead of the writer, so that a delay adds latency without limiting throughput.
    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        direction: Direction,
    ) -> io::Result<()> {
        let (queue, mut queued) = mpsc::channel(1024);
        let read = async move {
            let mut buffer = vec![0; 16 * 1024];
            while let Ok(length @ 1..) = from.read(&mut buffer).await {
                match direction {
                    Direction::ToServer => self.remember(&buffer[..length]),
                    Direction::ToClient => self.replace(&mut buffer[..length]),
                }
                let due = Instant::now() + self.network.lock().delay;
                queue.send((due, buffer[..length].to_vec())).await.map_err(io::Error::other)?;
            }
            Ok(())
        };
        let write = async {
            while let Some((due, bytes)) = queued.recv().await {
                // Even a timer that is already due can cost a millisecond.
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                if let Some(passed) = self.carry(direction, bytes.len()) {
                    sleep_until(passed).await;
                }
                self.until(Flow::Open).await;
                to.write_all(&bytes).await?;
            }
            self.until(Flow::Open).await;
            to.shutdown().await
        };
        tokio::try_join!(read, write).map(drop)
    }

    fn carry(&self, direction: Direction, length: usize) -> Option<Instant> {
        Some(self.network.lock().throttle.as_mut()?.carry(direction, length))
    }

    fn replace(&self, bytes: &mut [u8]) {
        for (from, to) in &self.network.lock().replacements {
            while let Some(at) = bytes.windows(from.len()).position(|window| window == from) {
                bytes[at..at + to.len()].copy_from_slice(to);
            }
        }
    }

    fn remember(&self, bytes: &[u8]) {
        let mut sent = self.sent.lock();
        sent.extend_from_slice(bytes);
        let length = sent.len();
        if length > 3 * REMEMBERED {
            sent.drain(REMEMBERED..length - REMEMBERED);
        }
    }
}
