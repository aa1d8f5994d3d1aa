//! Which faults a seed has, and when. No I/O happens here.

use std::{fmt, time::Duration};

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    Kill,
    Freeze,
    /// Closes connections.
    Cut,
    /// Holds bytes back, and delivers them late.
    Stall,
}

/// Cutting or stalling a replica parts it from the hub's API server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Replica {
    Leader,
    Follower,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Server {
    Hub,
    East,
    West,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edge {
    Agent,
    Tunnel,
    LinkToEast,
    AgentsLinkToWest,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Chore {
    CompactEtcd,
    RotateTokens,
    RotateCa(&'static str),
}

pub struct Step<T> {
    pub pause: Duration,
    pub fault: T,
    pub hold: Duration,
}

/// Four lanes that run side by side, so that faults overlap.
pub struct Schedule {
    pub replicas: Vec<Step<(Harm, Replica)>>,
    pub servers: Vec<Step<(Harm, Server)>>,
    pub edges: Vec<Step<(Harm, Edge)>>,
    pub chores: Vec<Step<Chore>>,
}

fn lane<T>(random: &mut Rng, mut faults: Vec<T>) -> Vec<Step<T>> {
    random.shuffle(&mut faults);
    let mut tenths = |range| Duration::from_millis(random.u64(range) * 100);
    faults.into_iter().map(|fault| Step { pause: tenths(10..40), fault, hold: tenths(5..35) }).collect()
}

impl Schedule {
    /// Some choices go round with the seed, so that consecutive seeds cover them evenly.
    pub fn of(seed: u64) -> Self {
        use {Edge::*, Harm::*};
        let (random, turn) = (&mut Rng::with_seed(seed), seed as usize);
        let (harms, servers) = ([Freeze, Stall, Kill, Cut], [Server::Hub, Server::East, Server::West]);
        let replicas = vec![(harms[turn % 4], Replica::Leader), (harms[(turn + turn / 4) % 4], Replica::Follower)];
        let servers = vec![(Kill, servers[turn % 3]), (Freeze, servers[(turn + turn / 3) % 3])];
        let mut links = [Tunnel, LinkToEast, AgentsLinkToWest].map(|link| [(Cut, link), (Stall, link)]).concat();
        random.shuffle(&mut links);
        let edges = vec![([Kill, Freeze][turn / 2 % 2], Agent), links[0], links[1]];
        let ca = ["principal", "agent", "replica", "proxy", "principal"][turn % 5];
        Self {
            replicas: lane(random, replicas),
            servers: lane(random, servers),
            edges: lane(random, edges),
            chores: lane(random, vec![Chore::CompactEtcd, Chore::RotateTokens, Chore::RotateCa(ca)]),
        }
    }
}

fn show<T: fmt::Debug>(out: &mut fmt::Formatter, name: &str, lane: &[Step<T>]) -> fmt::Result {
    let steps = lane.iter().map(|Step { pause, fault, hold }| format!("+{pause:?} {fault:?} {hold:?}"));
    writeln!(out, "  {name:9}{}", steps.collect::<Vec<_>>().join("; "))
}

impl fmt::Display for Schedule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        show(out, "replicas", &self.replicas)?;
        show(out, "servers", &self.servers)?;
        show(out, "edges", &self.edges)?;
        show(out, "chores", &self.chores)
    }
}
