//! What travels on the event stream, and its CloudEvents form.

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Kind, live};
use crate::{
    api::{is_dns_label, is_dns_name},
    k8s::object::{Key, Object, ObjectExt},
    link::{
        envelope::{self, ControlEvent, Extensions, StreamEvent, TYPE_PREFIX, attribute},
        event_stream::Refusal,
        proto::cloudevents::{CloudEvent, cloud_event::Data},
    },
    util::tree::{TreeError, parse_json},
};

/// The largest payload outside the live view, which is more than any API server would store.
const MAX_PAYLOAD_BYTES: usize = 4 << 20;
/// The largest tree of an object. That of an Application's status is about twelve times its text.
const MAX_OBJECT_TREE_BYTES: usize = 32 << 20;

const SCHEMAS: [(Kind, &str); 4] = [
    (Kind::Application, "application"),
    (Kind::AppProject, "appproject"),
    (Kind::Repository, "repository"),
    (Kind::GpgKey, "gpgkey"),
];
const ACTIONS: [(Action, &str); 7] = [
    (Action::Create, "create"),
    (Action::SpecUpdate, "spec-update"),
    (Action::StatusUpdate, "status-update"),
    (Action::Delete, "delete"),
    (Action::SetOperation, "set-operation"),
    (Action::TerminateOperation, "terminate-operation"),
    (Action::Release, "release"),
];

/// What an event asks for, or says has happened to its object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Create,
    SpecUpdate,
    StatusUpdate,
    Delete,
    SetOperation,
    TerminateOperation,
    /// Only to our own agent: the hub no longer says what this copy should be, so stop reverting changes to it.
    Release,
}

/// An event of argocd-agent's protocol. The side that has an object's original is its source, and the other its
/// replica.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Object(Kind, Action, Box<Object>),
    /// An agent will not take an Application.
    Error(ApplicationError),
    /// From a replica: this is the copy that I have, if any.
    RequestUpdate(Reference),
    /// From a source: I have this; answer with a [`RequestUpdate`](Self::RequestUpdate).
    Synced(Reference),
    /// From a replica: tell me what you have.
    RequestList,
    /// From a source: tell me which copies you have.
    RequestResync,
    /// See [`ControlEvent::Ping`].
    Ping,
    /// Part of Argo CD's live view.
    Live(Box<live::Message>),
    /// See [`ControlEvent::Processed`].
    Processed,
}

/// Why an agent will not take an Application.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ApplicationError {
    pub resource_name: String,
    #[serde(default)]
    pub resource_namespace: String,
    pub message: String,
}

/// An object as one side knows it during a resync.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Reference {
    pub kind: Kind,
    #[serde(default)]
    pub namespace: String,
    pub name: String,
    /// The original's UID. Empty if the replica has no copy.
    #[serde(default)]
    pub uid: String,
    /// The [`checksum`](super::checksum()) of the copy. `None` asks for the object whatever its content.
    #[serde(default)]
    pub checksum: Option<ByteString>,
}

impl Reference {
    pub fn new(kind: Kind, key: &Key, uid: &str) -> Self {
        Self { kind, namespace: key.namespace.clone(), name: key.name.clone(), uid: uid.to_owned(), checksum: None }
    }

    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }
}

impl Event {
    pub fn object(kind: Kind, action: Action, object: Object) -> Self {
        Self::Object(kind, action, Box::new(object))
    }

    /// An event about an object that is known only by name.
    pub fn stub(kind: Kind, action: Action, key: &Key, uid: &str) -> Self {
        let mut stub = key.blank();
        stub.metadata.uid = Some(uid.to_owned());
        Self::object(kind, action, stub)
    }

    /// The event in its envelope. `extensions` are the attributes that identify it.
    pub fn encode(&self, extensions: impl IntoIterator<Item = (String, String)>) -> CloudEvent {
        let mut extensions: Extensions = extensions.into_iter().collect();
        let (schema, suffix, payload) = match self {
            Self::Object(kind, action, object) => (name_of(&SCHEMAS, *kind), name_of(&ACTIONS, *action), json(object)),
            Self::Error(error) => ("application", "error", json(error)),
            Self::RequestUpdate(reference) => ("resourceResync", "request-update", json(reference)),
            Self::Synced(reference) => ("resourceResync", "response-synced-resource", json(reference)),
            Self::RequestList => ("resourceResync", "request-synced-resource-list", br#"{"checksum":null}"#.into()),
            Self::RequestResync => ("resourceResync", "request-resource-resync", b"{}".into()),
            Self::Live(message) => message.encode(),
            Self::Ping => return ControlEvent::Ping.to_envelope(extensions),
            Self::Processed => return ControlEvent::Processed.to_envelope(extensions),
        };
        if let Self::Object(_, _, object) = self {
            extensions.push(("subject".to_owned(), object.key().to_string()));
        }
        let prefix = if live::METHODS.contains(&suffix) { "" } else { TYPE_PREFIX };
        envelope::new(schema, format!("{prefix}{suffix}"), payload, extensions)
    }

    /// The event in an envelope, provided that the names in it are safe to put into a path.
    pub fn decode(envelope: &CloudEvent) -> Result<Self, Refusal> {
        let payload = match &envelope.data {
            Some(Data::BinaryData(bytes)) => bytes.as_slice(),
            Some(Data::TextData(text)) => text.as_bytes(),
            _ => &[],
        };
        let schema = attribute(envelope, "dataschema").ok_or(Refusal::Malformed)?;
        let limit = if matches!(schema, "redis" | "resource") { live::MAX_PAYLOAD_BYTES } else { MAX_PAYLOAD_BYTES };
        if payload.len() > limit {
            return Err(Refusal::Oversized);
        }
        let method = live::METHODS.into_iter().find(|method| *method == envelope.r#type);
        let suffix = method.or(envelope.r#type.strip_prefix(TYPE_PREFIX)).ok_or(Refusal::Unknown)?;
        let event = match (schema, suffix) {
            ("application", "error") => Self::Error(parse(payload)?),
            ("resourceResync", "request-update") => Self::RequestUpdate(parse(payload)?),
            ("resourceResync", "response-synced-resource") => Self::Synced(parse(payload)?),
            ("resourceResync", "request-synced-resource-list") => Self::RequestList,
            ("resourceResync", "request-resource-resync") => Self::RequestResync,
            _ if let Some(control) = ControlEvent::from_schema(schema) => match control {
                ControlEvent::Ping => Self::Ping,
                ControlEvent::Processed => Self::Processed,
            },
            _ if let Some(message) = live::Message::decode(schema, suffix, payload) => Self::Live(message?.into()),
            _ => Self::Object(named(&SCHEMAS, schema)?, named(&ACTIONS, suffix)?, parse_tree(payload)?),
        };
        let is_valid =
            |Key { namespace, name }| is_dns_name(&name) && (namespace.is_empty() || is_dns_label(&namespace));
        if event.key().is_none_or(is_valid) { Ok(event) } else { Err(Refusal::Malformed) }
    }

    /// The object that the event is about, as its sender names it.
    pub fn key(&self) -> Option<Key> {
        match self {
            Self::Object(_, _, object) => Some(object.key()),
            Self::Error(error) => Some(Key::new(&error.resource_namespace, &error.resource_name)),
            Self::RequestUpdate(reference) | Self::Synced(reference) => Some(reference.key()),
            _ => None,
        }
    }
}

impl StreamEvent for Event {
    fn to_envelope(&self, extensions: Extensions) -> CloudEvent {
        self.encode(extensions)
    }

    fn from_envelope(envelope: &CloudEvent) -> Result<Self, Refusal> {
        Self::decode(envelope)
    }

    fn is_ack(&self) -> bool {
        matches!(self, Self::Processed)
    }
}

fn name_of<T: PartialEq>(names: &[(T, &'static str)], wanted: T) -> &'static str {
    names.iter().find(|(value, _)| *value == wanted).map_or("", |(_, name)| name)
}

fn named<T: Copy>(names: &[(T, &str)], wanted: &str) -> Result<T, Refusal> {
    names.iter().find(|(_, name)| *name == wanted).map(|(value, _)| *value).ok_or(Refusal::Unknown)
}

pub(super) fn json(payload: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(payload).unwrap_or_default()
}

/// Parses a payload into a type with maps or lists, which may take far more memory than its text.
pub(super) fn parse_tree<T: DeserializeOwned>(payload: &[u8]) -> Result<T, Refusal> {
    parse_json(payload, MAX_OBJECT_TREE_BYTES).map_err(|error| match error {
        TreeError::Invalid(_) => Refusal::Malformed,
        TreeError::TooLarge(_) => Refusal::Oversized,
    })
}

/// Parses a payload into a type that takes no more memory than its text.
pub(super) fn parse<T: DeserializeOwned>(payload: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(payload).map_err(|_| Refusal::Malformed)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn events_round_trip_exactly_if_their_names_are_valid(
            (kind, _) in select(&SCHEMAS[..]),
            (action, _) in select(&ACTIONS[..]),
            name in "[a./?-]{0,3}",
            namespace in "[a.]{0,2}",
        ) {
            let key = Key::new(&namespace, &name);
            let is_valid = is_dns_name(&name) && !namespace.contains('.');
            for event in [Event::stub(kind, action, &key, "u"), Event::RequestUpdate(Reference::new(kind, &key, ""))] {
                let decoded = Event::decode(&event.encode([]));
                prop_assert_eq!(decoded, if is_valid { Ok(event) } else { Err(Refusal::Malformed) });
            }
        }

        #[test]
        fn a_payload_that_is_cut_short_is_refused(cut: prop::sample::Index) {
            let mut envelope = Event::stub(Kind::Application, Action::Create, &Key::new("n", "a"), "u").encode([]);
            let Some(Data::BinaryData(payload)) = &mut envelope.data else { unreachable!() };
            payload.truncate(cut.index(payload.len()));
            prop_assert_eq!(Event::decode(&envelope), Err(Refusal::Malformed));
        }
    }
}
