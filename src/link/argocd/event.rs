//! What travels on the event stream, and its CloudEvents form.

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Kind, live};
use crate::{
    api::{is_dns_label, is_dns_name},
    k8s::object::{Key, Object, ObjectExt},
    link::{
        event_stream::Refusal,
        proto::cloudevents::{
            CloudEvent, CloudEventAttributeValue, cloud_event::Data, cloud_event_attribute_value::Attr,
        },
    },
};

const TYPE_PREFIX: &str = "io.argoproj.argocd-agent.event.";
/// More than any API server would store.
const MAX_PAYLOAD_BYTES: usize = 4 << 20;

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
    Ping,
    /// Part of Argo CD's live view.
    Live(Box<live::Message>),
    Processed,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ApplicationError {
    pub resource_name: String,
    #[serde(default)]
    pub resource_namespace: String,
    pub message: String,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Reference {
    pub kind: Kind,
    #[serde(default)]
    pub namespace: String,
    pub name: String,
    /// Of the original. Empty if the replica has no copy.
    #[serde(default)]
    pub uid: String,
    /// `None` asks for the object whatever its content.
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

    /// `extensions` are the attributes that identify it.
    pub fn encode(&self, extensions: impl IntoIterator<Item = (String, String)>) -> CloudEvent {
        let (schema, suffix, payload) = match self {
            Self::Object(kind, action, object) => (name_of(&SCHEMAS, *kind), name_of(&ACTIONS, *action), json(object)),
            Self::Error(problem) => ("application", "error", json(problem)),
            Self::RequestUpdate(reference) => ("resourceResync", "request-update", json(reference)),
            Self::Synced(reference) => ("resourceResync", "response-synced-resource", json(reference)),
            Self::RequestList => ("resourceResync", "request-synced-resource-list", br#"{"checksum":null}"#.into()),
            Self::RequestResync => ("resourceResync", "request-resource-resync", b"{}".into()),
            Self::Ping => ("heartbeat", "ping", Vec::new()),
            Self::Live(message) => message.encode(),
            Self::Processed => ("eventProcessed", "processed", Vec::new()),
        };
        let mut attributes = vec![("dataschema".to_owned(), Attr::CeUri(schema.to_owned()))];
        if !payload.is_empty() {
            attributes.push(("datacontenttype".to_owned(), Attr::CeString("application/json".to_owned())));
        }
        if let Self::Object(_, _, object) = self {
            attributes.push(("subject".to_owned(), Attr::CeString(object.key().to_string())));
        }
        attributes.extend(extensions.into_iter().map(|(name, value)| (name, Attr::CeString(value))));
        CloudEvent {
            spec_version: "1.0".to_owned(),
            r#type: if live::METHODS.contains(&suffix) { suffix.to_owned() } else { format!("{TYPE_PREFIX}{suffix}") },
            attributes: attributes
                .into_iter()
                .map(|(name, it)| (name, CloudEventAttributeValue { attr: Some(it) }))
                .collect(),
            data: Some(Data::BinaryData(payload)),
            ..CloudEvent::default()
        }
    }

    pub fn decode(envelope: &CloudEvent) -> Result<Self, Refusal> {
        let payload = match &envelope.data {
            Some(Data::BinaryData(bytes)) => bytes.as_slice(),
            Some(Data::TextData(text)) => text.as_bytes(),
            _ => &[],
        };
        let schema = attribute(envelope, "dataschema").ok_or(Refusal::Malformed)?;
        if payload.len()
            > if matches!(schema, "redis" | "resource") { live::MAX_PAYLOAD_BYTES } else { MAX_PAYLOAD_BYTES }
        {
            return Err(Refusal::Oversized);
        }
        let method = live::METHODS.into_iter().find(|method| *method == envelope.r#type);
        let event = match (schema, method.or(envelope.r#type.strip_prefix(TYPE_PREFIX)).ok_or(Refusal::Unknown)?) {
            ("application", "error") => Self::Error(parse(payload)?),
            ("resourceResync", "request-update") => Self::RequestUpdate(parse(payload)?),
            ("resourceResync", "response-synced-resource") => Self::Synced(parse(payload)?),
            ("resourceResync", "request-synced-resource-list") => Self::RequestList,
            ("resourceResync", "request-resource-resync") => Self::RequestResync,
            ("heartbeat", _) => Self::Ping,
            (schema, suffix) if let Some(message) = live::Message::decode(schema, suffix, payload) => {
                Self::Live(message?.into())
            }
            ("eventProcessed", _) => Self::Processed,
            (schema, suffix) => Self::Object(named(&SCHEMAS, schema)?, named(&ACTIONS, suffix)?, parse(payload)?),
        };
        let is_valid =
            |Key { namespace, name }| is_dns_name(&name) && (namespace.is_empty() || is_dns_label(&namespace));
        if event.key().is_none_or(is_valid) { Ok(event) } else { Err(Refusal::Malformed) }
    }

    /// The object that the event is about, as its sender names it.
    pub fn key(&self) -> Option<Key> {
        match self {
            Self::Object(_, _, object) => Some(object.key()),
            Self::Error(problem) => Some(Key::new(&problem.resource_namespace, &problem.resource_name)),
            Self::RequestUpdate(reference) | Self::Synced(reference) => Some(reference.key()),
            _ => None,
        }
    }
}

pub fn attribute<'a>(envelope: &'a CloudEvent, name: &str) -> Option<&'a str> {
    match envelope.attributes.get(name)?.attr.as_ref()? {
        Attr::CeString(text) | Attr::CeUri(text) => Some(text),
        _ => None,
    }
}

fn name_of<T: PartialEq>(names: &[(T, &'static str)], wanted: T) -> &'static str {
    names.iter().find(|(value, _)| *value == wanted).map_or("", |(_, name)| name)
}

fn named<T: Copy>(names: &[(T, &str)], wanted: &str) -> Result<T, Refusal> {
    names.iter().find(|(_, name)| *name == wanted).map(|(value, _)| *value).ok_or(Refusal::Unknown)
}

pub fn json(payload: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(payload).unwrap_or_default()
}

pub fn parse<T: DeserializeOwned>(payload: &[u8]) -> Result<T, Refusal> {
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
            (kind, _) in select(&SCHEMAS[..]), (action, _) in select(&ACTIONS[..]), name in "[a./?-]{0,3}", namespace in "[a.]{0,2}",
        ) {
            let key = Key::new(&namespace, &name);
            let is_valid = is_dns_name(&name) && !namespace.contains('.');
            for event in [Event::stub(kind, action, &key, "u"), Event::RequestUpdate(Reference::new(kind, &key, ""))] {
                prop_assert_eq!(Event::decode(&event.encode([])), if is_valid { Ok(event) } else { Err(Refusal::Malformed) });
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
