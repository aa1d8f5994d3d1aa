//! A long line: it delays every byte, those of flow control included, and may limit how many pass in a second.

use std::{io, sync::Mutex, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{Semaphore, mpsc},
    time::{Instant, sleep, sleep_until},
};

const READ_BYTES: usize = 64 << 10;
/// How much one connection may have under way in one direction. It stands for TCP's window.
const MAX_BYTES_IN_FLIGHT: usize = 16 << 20;

pub struct Line {
    round_trip: Duration,
    bytes_per_second: Option<u32>,
    /// For each direction, when all that was put on the line so far has left.
    free_at: [Mutex<Instant>; 2],
}

impl Line {
    pub fn new(round_trip: Duration, bytes_per_second: Option<u32>) -> Self {
        Self { round_trip, bytes_per_second, free_at: [(); 2].map(|()| Instant::now().into()) }
    }

    pub async fn carry(&self, near: &mut TcpStream, far: &mut TcpStream) -> io::Result<()> {
        // TCP's own handshake.
        sleep(self.round_trip).await;
        let (from_near, to_near) = near.split();
        let (from_far, to_far) = far.split();
        tokio::try_join!(self.one_way(from_near, to_far, 0), self.one_way(from_far, to_near, 1)).map(drop)
    }

    async fn one_way(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, direction: usize) -> io::Result<()> {
        let window = Semaphore::new(MAX_BYTES_IN_FLIGHT);
        let (sender, mut in_flight) = mpsc::unbounded_channel();
        let send = async {
            let mut buffer = vec![0; READ_BYTES];
            loop {
                // What came before a reset still arrives, so that counts as an end.
                let length = from.read(&mut buffer).await.unwrap_or(0);
                let permit = window.acquire_many(length as u32).await.unwrap();
                self.wait_for_bandwidth(length, direction).await;
                sender.send((Instant::now() + self.round_trip / 2, buffer[..length].to_vec(), permit)).unwrap();
                if length == 0 {
                    return Ok(());
                }
            }
        };
        let deliver = async {
            while let Some((arrival, bytes, _permit)) = in_flight.recv().await {
                sleep_until(arrival).await;
                if bytes.is_empty() {
                    break;
                }
                to.write_all(&bytes).await?;
            }
            to.shutdown().await
        };
        tokio::try_join!(send, deliver).map(drop)
    }

    async fn wait_for_bandwidth(&self, length: usize, direction: usize) {
        let Some(rate) = self.bytes_per_second else { return };
        let departure = {
            let mut free_at = self.free_at[direction].lock().unwrap();
            let start = Instant::now().max(*free_at);
            *free_at = start + Duration::from_secs_f64(length as f64 / f64::from(rate));
            start
        };
        // A timer is up to a millisecond late, which would add up if every small piece waited.
        sleep_until(departure - Duration::from_millis(2)).await;
    }
}
