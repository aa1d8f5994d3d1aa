//! The merged resourceVersion: where in each member's history a list or event stands.
//!
//! It is `f1-` and then unpadded base64url of: a flags byte, the object's own position if it has one, and either
//! every member's position or a handle. Callers can forge one, so it only ever chooses positions: members are looked
//! up in the view, never taken from here.

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use crate::{
    api::Names,
    net::kube_http::{
        ApiError,
        protobuf::{Malformed, put_varint, take, take_varint},
    },
};

const PREFIX: &str = "f1-";

const HAS_OWN: u8 = 1;
const QUALIFIED: u8 = 2;
const HANDLE: u8 = 4;
const UNORDERED: u8 = 8;
const QUALIFIED_NAMESPACES: u8 = 16;

/// A short hash that stands for a member's name.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct MemberKey(pub [u8; 5]);

impl MemberKey {
    pub fn of(name: &str) -> Self {
        Self(short_hash(name.as_bytes()))
    }
}

/// A member, and the cluster that its name pointed at.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemberOrigin {
    pub member: MemberKey,
    cluster: [u8; 3],
}

impl MemberOrigin {
    pub fn new(member: &str, cluster: &str) -> Self {
        Self { member: MemberKey::of(member), cluster: short_hash(cluster.as_bytes()) }
    }

    pub fn at(self, version: impl Into<String>) -> Position {
        Position { origin: self, version: version.into() }
    }
}

/// The first `N` bytes of the SHA-256 of `input`.
pub fn short_hash<const N: usize>(input: &[u8]) -> [u8; N] {
    let hash = digest(&SHA256, input);
    std::array::from_fn(|index| hash.as_ref()[index])
}

/// A point in one cluster's history.
#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    pub origin: MemberOrigin,
    /// The member's own resourceVersion. Empty for APIs that have none, such as metrics.
    pub version: String,
}

impl Position {
    /// The same point as one of the whole `member`, although it was reached in one namespace.
    pub fn of_member(&self, member: MemberKey) -> Self {
        MemberOrigin { member, ..self.origin }.at(&self.version)
    }

    /// The native version, provided that the member is still the same cluster.
    pub fn on(&self, origin: MemberOrigin) -> Result<&str, ApiError> {
        if self.origin == origin { Ok(&self.version) } else { Err(expired("the member is now another cluster")) }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.origin.member.0);
        out.extend_from_slice(&self.origin.cluster);
        // Versions are nearly always decimal, which a varint halves. The low bit says which follows.
        match self.version.parse::<u64>() {
            Ok(number @ 1..0x8000_0000_0000_0000) if !self.version.starts_with(['0', '+']) => {
                put_varint(out, number << 1 | 1);
            }
            _ => write_text(out, &self.version),
        }
    }

    pub fn read(input: &mut &[u8]) -> Result<Self, Malformed> {
        let origin = MemberOrigin { member: MemberKey(read_array(input)?), cluster: read_array(input)? };
        if input.first().is_some_and(|first| first & 1 == 1) {
            return Ok(origin.at((take_varint(input)? >> 1).to_string()));
        }
        Ok(origin.at(read_text(input)?))
    }
}

pub fn write_text(out: &mut Vec<u8>, text: &str) {
    put_varint(out, (text.len() as u64) << 1);
    out.extend_from_slice(text.as_bytes());
}

pub fn read_text(input: &mut &[u8]) -> Result<String, Malformed> {
    let length = take_varint(input)? >> 1;
    String::from_utf8(take(input, length)?.to_vec()).map_err(|_| Malformed)
}

pub fn read_array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], Malformed> {
    take(input, N as u64)?.try_into().map_err(|_| Malformed)
}

/// Encodes `bytes` as a token. It adds a checksum, since a token that was cut short at a boundary would otherwise read
/// as one with fewer members.
pub fn seal(prefix: &str, mut bytes: Vec<u8>) -> String {
    bytes.extend(checksum(&bytes));
    let mut token = prefix.to_owned();
    BASE64_URL_SAFE_NO_PAD.encode_string(bytes, &mut token);
    token
}

/// The bytes of a token that [`seal`] made.
pub fn unseal(prefix: &str, token: &str) -> Result<Vec<u8>, Malformed> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix(prefix).ok_or(Malformed)?).map_err(|_| Malformed)?;
    let (content, sum) = bytes.split_last_chunk().ok_or(Malformed)?;
    if checksum(content) == *sum { Ok(content.to_vec()) } else { Err(Malformed) }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum().to_le_bytes()
}

/// Where a merged version says that the members stand.
#[derive(Clone, Debug, PartialEq)]
pub enum Positions<List = Vec<Position>> {
    /// Every member's position. A member that is not listed has contributed nothing yet, and a watch replays it.
    Inline(List),
    /// A step in a journal that one replica keeps.
    Handle { journal: u64, step: u64 },
    /// None: the version was issued during a member's initial events, which come in no order that could be resumed.
    Unordered,
}

/// A view's resourceVersion, decoded.
#[derive(Clone, Debug, PartialEq)]
pub struct MergedVersion {
    /// The position of the object that carries this version, so that a write needs nothing else.
    pub own: Option<Position>,
    /// How the view named objects. An informer's keys are useless once that changes.
    pub names: Names,
    pub positions: Positions,
}

impl MergedVersion {
    /// Whether `text` is a merged version, as opposed to a member's own.
    pub fn is_ours(text: &str) -> bool {
        text.starts_with(PREFIX)
    }

    pub fn encode<'a>(
        own: Option<&Position>,
        names: Names,
        positions: Positions<impl Iterator<Item = &'a Position>>,
    ) -> String {
        let mut bytes = vec![match names {
            Names::Plain => 0,
            Names::Qualified => QUALIFIED,
            Names::QualifiedNamespaces => QUALIFIED_NAMESPACES,
        }];
        if let Some(own) = own {
            bytes[0] |= HAS_OWN;
            own.write(&mut bytes);
        }
        match positions {
            Positions::Inline(positions) => {
                for position in positions {
                    position.write(&mut bytes);
                }
            }
            Positions::Handle { journal, step } => {
                bytes[0] |= HANDLE;
                bytes.extend(journal.to_le_bytes());
                put_varint(&mut bytes, step);
            }
            Positions::Unordered => bytes[0] |= UNORDERED,
        }
        seal(PREFIX, bytes)
    }

    pub fn decode(text: &str) -> Result<Self, Malformed> {
        let bytes = unseal(PREFIX, text)?;
        let mut input = bytes.as_slice();
        let [flags] = read_array(&mut input)?;
        let own = (flags & HAS_OWN != 0).then(|| Position::read(&mut input)).transpose()?;
        let names = match flags & (QUALIFIED | QUALIFIED_NAMESPACES) {
            0 => Names::Plain,
            QUALIFIED => Names::Qualified,
            QUALIFIED_NAMESPACES => Names::QualifiedNamespaces,
            _ => return Err(Malformed),
        };
        let positions = match flags & !(HAS_OWN | QUALIFIED | QUALIFIED_NAMESPACES) {
            0 => Positions::Inline(read_all(&mut input, Position::read)?),
            HANDLE => Positions::Handle {
                journal: u64::from_le_bytes(read_array(&mut input)?),
                step: take_varint(&mut input)?,
            },
            UNORDERED => Positions::Unordered,
            _ => return Err(Malformed),
        };
        Ok(Self { own, names, positions })
    }
}

pub fn read_all<T>(input: &mut &[u8], read: impl Fn(&mut &[u8]) -> Result<T, Malformed>) -> Result<Vec<T>, Malformed> {
    std::iter::from_fn(|| (!input.is_empty()).then(|| read(input))).collect()
}

/// The 410 that makes a client list again.
pub fn expired(why: &str) -> ApiError {
    ApiError::expired(format!("{why}; list again"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(version: &MergedVersion) -> String {
        let positions = match &version.positions {
            Positions::Inline(all) => Positions::Inline(all.iter()),
            &Positions::Handle { journal, step } => Positions::Handle { journal, step },
            Positions::Unordered => Positions::Unordered,
        };
        MergedVersion::encode(version.own.as_ref(), version.names, positions)
    }

    /// Clients hold versions across upgrades of the proxy.
    #[test]
    fn the_format_is_stable() {
        let east = MemberOrigin::new("east", "uid-1").at("1234");
        let west = MemberOrigin::new("west", "uid-2").at("opaque");
        let version = MergedVersion {
            own: Some(east.clone()),
            names: Names::Qualified,
            positions: Positions::Inline(vec![east, west]),
        };
        assert_eq!(encode(&version), "f1-A2vbJisCSkmspRNr2yYrAkpJrKUTdqeWIIuvrsIMb3BhcXVl5uabug");
    }

    fn position() -> impl Strategy<Value = Position> {
        ("[a-z]{1,3}", "[0-9]{0,22}|\\+1|.{0,5}")
            .prop_map(|(name, version)| MemberOrigin::new(&name, "uid").at(version))
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn versions_round_trip_and_cut_ones_are_refused(
            own in prop::option::of(position()),
            names in prop::sample::select(&[Names::Plain, Names::Qualified, Names::QualifiedNamespaces][..]),
            positions in prop_oneof![
                prop::collection::vec(position(), 0..5).prop_map(Positions::Inline),
                any::<(u64, u64)>().prop_map(|(journal, step)| Positions::Handle { journal, step }),
                Just(Positions::Unordered),
            ],
            cut: prop::sample::Index,
        ) {
            let version = MergedVersion { own, names, positions };
            let text = encode(&version);
            prop_assert_eq!(MergedVersion::decode(&text), Ok(version));
            prop_assert_eq!(MergedVersion::decode(&text[..cut.index(text.len())]), Err(Malformed));
        }

        #[test]
        fn whatever_decodes_encodes_to_the_same_meaning(bytes in prop::collection::vec(0..12u8, 0..30)) {
            if let Ok(version) = MergedVersion::decode(&seal(PREFIX, bytes)) {
                prop_assert_eq!(MergedVersion::decode(&encode(&version)), Ok(version));
            }
        }
    }
}
