//! The CloudEvents envelope of every event, and the two events that keep a stream going.

use super::{
    event_stream::Refusal,
    proto::cloudevents::{CloudEvent, CloudEventAttributeValue, cloud_event::Data, cloud_event_attribute_value::Attr},
};

/// The start of most events' `type`.
pub const TYPE_PREFIX: &str = "io.argoproj.argocd-agent.event.";

/// The names and values of an envelope's further attributes, such as those that identify its event.
pub type Extensions = Vec<(String, String)>;

/// A set of events that an [`EventStream`](super::event_stream::EventStream) can carry.
pub trait StreamEvent: Sized {
    fn to_envelope(&self, extensions: Extensions) -> CloudEvent;

    fn from_envelope(envelope: &CloudEvent) -> Result<Self, Refusal>;

    /// Whether this event acknowledges another.
    fn is_ack(&self) -> bool;
}

/// An event about the stream itself. A build without Argo CD knows no others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ControlEvent {
    /// Shows that the sender is alive.
    Ping,
    /// Acknowledges the event that its `eventid` names.
    Processed,
}

impl ControlEvent {
    /// The event that has this `dataschema`, whatever its type.
    pub fn from_schema(schema: &str) -> Option<Self> {
        [Self::Ping, Self::Processed].into_iter().find(|event| event.schema() == schema)
    }

    fn schema(self) -> &'static str {
        match self {
            Self::Ping => "heartbeat",
            Self::Processed => "eventProcessed",
        }
    }

    fn type_suffix(self) -> &'static str {
        match self {
            Self::Ping => "ping",
            Self::Processed => "processed",
        }
    }
}

impl StreamEvent for ControlEvent {
    fn to_envelope(&self, extensions: Extensions) -> CloudEvent {
        new(self.schema(), format!("{TYPE_PREFIX}{}", self.type_suffix()), Vec::new(), extensions)
    }

    fn from_envelope(envelope: &CloudEvent) -> Result<Self, Refusal> {
        let schema = attribute(envelope, "dataschema").ok_or(Refusal::Malformed)?;
        Self::from_schema(schema).ok_or(Refusal::Unknown)
    }

    fn is_ack(&self) -> bool {
        *self == Self::Processed
    }
}

/// An envelope around `payload`, which is JSON or empty.
pub fn new(schema: &str, event_type: String, payload: Vec<u8>, extensions: Extensions) -> CloudEvent {
    let mut attributes = vec![("dataschema".to_owned(), Attr::CeUri(schema.to_owned()))];
    if !payload.is_empty() {
        attributes.push(("datacontenttype".to_owned(), Attr::CeString("application/json".to_owned())));
    }
    attributes.extend(extensions.into_iter().map(|(name, value)| (name, Attr::CeString(value))));
    let attributes = attributes.into_iter().map(|(name, value)| (name, CloudEventAttributeValue { attr: Some(value) }));
    CloudEvent {
        spec_version: "1.0".to_owned(),
        r#type: event_type,
        attributes: attributes.collect(),
        data: Some(Data::BinaryData(payload)),
        ..CloudEvent::default()
    }
}

/// The value of an attribute that holds text.
pub fn attribute<'a>(envelope: &'a CloudEvent, name: &str) -> Option<&'a str> {
    match envelope.attributes.get(name)?.attr.as_ref()? {
        Attr::CeString(text) | Attr::CeUri(text) => Some(text),
        _ => None,
    }
}

#[test]
fn control_events_have_the_protocols_names_and_others_are_unknown() {
    for (event, schema, event_type) in [
        (ControlEvent::Ping, "heartbeat", "io.argoproj.argocd-agent.event.ping"),
        (ControlEvent::Processed, "eventProcessed", "io.argoproj.argocd-agent.event.processed"),
    ] {
        let envelope = event.to_envelope(Vec::new());
        assert_eq!(attribute(&envelope, "dataschema"), Some(schema));
        assert_eq!(envelope.r#type, event_type);
        assert_eq!(ControlEvent::from_envelope(&envelope), Ok(event));
    }
    let other = new("application", format!("{TYPE_PREFIX}create"), b"{}".to_vec(), Vec::new());
    assert_eq!(ControlEvent::from_envelope(&other), Err(Refusal::Unknown));
}
