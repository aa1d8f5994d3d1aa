//! Undoing, in a write, what a view did to the object when it was read.

use serde_json::{Value, json};

use super::{
    address::{split_name, two_members},
    document::Document,
    references,
    version::{MemberOrigin, MergedVersion},
};
use crate::{
    api::keys::CLUSTER_KEY,
    members::Fleet,
    modules::proxy::json::FieldPath,
    net::kube_http::{ApiError, Resource, Verb},
    util::tree::parse_json,
};

pub const NAME: FieldPath = FieldPath("/metadata/name", &[1, 1]);
const NAMESPACE: FieldPath = FieldPath("/metadata/namespace", &[1, 3]);
const VERSION: FieldPath = FieldPath("/metadata/resourceVersion", &[1, 6]);
const DELETE_PRECONDITION: FieldPath = FieldPath("/preconditions/resourceVersion", &[2, 2]);
const EVICTION_PRECONDITION: FieldPath = FieldPath("/deleteOptions/preconditions/resourceVersion", &[2, 2, 2]);
const OWNERS: FieldPath = FieldPath("/metadata/ownerReferences/*/name", &[1, 13, 3]);
const LABELS: FieldPath = FieldPath("/metadata/labels/*", &[1, 11, 2]);
/// kubectl sends it only in JSON.
const LAST_APPLIED: FieldPath =
    FieldPath("/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration", &[]);
/// The deepest path of a JSON patch that can lead to a field which is translated.
const MAX_TRANSLATED_DEPTH: usize = 8;
const MAX_MANIFEST_TREE_BYTES: usize = 4 << 20;
const ANNOTATIONS: &str = "/metadata/annotations";

/// The member that a write goes to.
pub struct Destination<'a> {
    pub member: &'a str,
    pub origin: MemberOrigin,
    /// The resource, as the member knows it.
    pub resource: &'a Resource,
    pub fleet: &'a Fleet,
}

impl Destination<'_> {
    /// Gives `document` the names and versions that the member knows.
    pub fn translate(&self, verb: Verb, document: &mut Document) -> Result<(), ApiError> {
        if matches!(verb, Verb::Delete | Verb::DeleteCollection) {
            return self.version(document, &DELETE_PRECONDITION);
        }
        let Some(operations) = document.operations_mut() else { return self.object(document) };
        let translated =
            std::mem::take(operations).into_iter().filter_map(|operation| self.operation(operation).transpose());
        *operations = translated.collect::<Result<_, _>>()?;
        Ok(())
    }

    fn object(&self, document: &mut Document) -> Result<(), ApiError> {
        self.names(document)?;
        if document.json().is_some() {
            document.edit(&LAST_APPLIED, |text| self.last_applied(text))?;
        }
        // Two members' versions can be equal by chance, so the member could not tell this conflict itself.
        if let Some(source) = document.take_annotation(CLUSTER_KEY)?
            && source != self.member
            && !document.get(&VERSION)?.is_empty()
        {
            return Err(self.read_elsewhere());
        }
        if self.resource.subresource.as_deref() == Some("eviction") {
            self.version(document, &EVICTION_PRECONDITION)?;
        }
        self.version(document, &VERSION)
    }

    /// Takes `@member` off every field that may have it.
    fn names(&self, document: &mut Document) -> Result<(), ApiError> {
        let suffix = format!("@{}", self.member);
        let native = |text: &str| text.strip_suffix(&suffix).map(str::to_owned);
        for (field, in_url) in [(&NAME, &self.resource.name), (&NAMESPACE, &self.resource.namespace)] {
            // A real name may itself end in `@member`.
            document.edit(field, |name| native(name).filter(|_| in_url.as_deref() != Some(name)))?;
        }
        // An Event's name starts with that of its subject.
        if !references::event_subject(self.resource).is_empty() && self.resource.name.is_none() {
            let inside = format!("{suffix}.");
            document.edit(&NAME, |name| name.contains(&inside).then(|| name.replacen(&inside, ".", 1)))?;
        }
        for field in references::derived(self.resource).iter().chain([&LABELS]) {
            document.edit(field, native)?;
        }
        // A member's garbage collector would delete an object whose owner is elsewhere.
        let mut elsewhere = None;
        for field in references::qualified(self.resource).iter().chain([&OWNERS]) {
            document.edit(field, |text| {
                let other = split_name(text, self.fleet).1.filter(|&member| member != self.member);
                elsewhere = other.map(str::to_owned).or(elsewhere.take());
                native(text)
            })?;
        }
        elsewhere.map_or(Ok(()), |other| Err(two_members(self.member, &other)))
    }

    /// The manifest that `kubectl apply` keeps, with native names. `None` if it has no others.
    fn last_applied(&self, manifest: &str) -> Option<String> {
        let manifest =
            manifest.contains('@').then(|| parse_json(manifest.as_bytes(), MAX_MANIFEST_TREE_BYTES).ok())??;
        let mut document = Document::from_json(manifest);
        self.names(&mut document).ok()?;
        document.is_changed().then(|| format!("{}\n", document.into_json()))
    }

    fn version(&self, document: &mut Document, field: &FieldPath) -> Result<(), ApiError> {
        let version = document.get(field)?;
        if MergedVersion::is_ours(&version) { document.set(field, &self.native_version(&version)?) } else { Ok(()) }
    }

    /// The member's own version inside a merged one. It is never empty, since that would turn a conditional write into
    /// an unconditional one.
    pub fn native_version(&self, merged: &str) -> Result<String, ApiError> {
        let own = MergedVersion::decode(merged).ok().and_then(|version| version.own);
        own.filter(|own| own.origin == self.origin && !own.version.is_empty())
            .map(|own| own.version)
            .ok_or_else(|| self.read_elsewhere())
    }

    /// The 409 for an object that was read from another member or cluster.
    fn read_elsewhere(&self) -> ApiError {
        ApiError::conflict(format!(
            "this resourceVersion is not of an object on member {:?}; read the object again and retry",
            self.member
        ))
    }

    /// Translates one step of a JSON patch. Its value is put in an otherwise empty object at its path, translated like
    /// any object, and taken out again. `None` drops a step that is about our annotation.
    fn operation(&self, mut operation: Value) -> Result<Option<Value>, ApiError> {
        let path = operation["path"].as_str().unwrap_or_default().to_owned();
        if path.strip_prefix(ANNOTATIONS) == Some(&format!("/{}", CLUSTER_KEY.replace('/', "~1"))) {
            let fails = operation["op"] == "test" && operation["value"] != self.member;
            return if fails { Err(self.read_elsewhere()) } else { Ok(None) };
        }
        let is_translated =
            path.matches('/').count() <= MAX_TRANSLATED_DEPTH && (path.is_empty() || path.starts_with('/'));
        if let Some(value) = operation.get_mut("value").filter(|_| is_translated) {
            let keys = path.split('/').skip(1).map(|key| key.replace("~1", "/").replace("~0", "~"));
            let keys = keys.collect::<Vec<_>>().into_iter().rev();
            let mut document =
                Document::from_json(keys.fold(value.take(), |inner, key| Value::from_iter([(key, inner)])));
            self.object(&mut document)?;
            *value = document.into_json().pointer_mut(&path).map(Value::take).unwrap_or_default();
        }
        Ok(Some(operation))
    }
}

/// Whether a JSON patch counts on the object having annotations. In a view every object seems to.
pub fn assumes_annotations(document: &Document) -> bool {
    let operations = document.json().and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default();
    operations.iter().any(|operation| operation["path"].as_str().is_some_and(|path| path.starts_with(ANNOTATIONS)))
}

/// Makes a JSON patch create the annotations first, and fail if somebody else has just done so.
pub fn create_annotations_first(document: &mut Document) {
    let first = [
        json!({"op": "test", "path": ANNOTATIONS, "value": null}),
        json!({"op": "add", "path": ANNOTATIONS, "value": {}}),
    ];
    if let Some(operations) = document.operations_mut() {
        operations.splice(..0, first);
    }
}

#[cfg(test)]
mod tests {
    use super::{super::version::Positions, *};

    fn version_on(member: &str, cluster: &str) -> String {
        MergedVersion::encode(
            Some(&MemberOrigin::new(member, cluster).at("42")),
            crate::api::Names::Plain,
            Positions::<std::iter::Empty<_>>::Unordered,
        )
    }

    fn translate(verb: Verb, content_type: &str, body: impl ToString) -> Result<String, u16> {
        translate_for(&Resource { name: Some("web".into()), ..Resource::default() }, verb, content_type, body)
    }

    fn translate_for(resource: &Resource, verb: Verb, content_type: &str, body: impl ToString) -> Result<String, u16> {
        let fleet = &crate::members::fleet_of(&["east", "west"]);
        let destination = Destination { member: "east", origin: MemberOrigin::new("east", "uid"), resource, fleet };
        let translated = Document::parse(content_type, body.to_string().into())
            .and_then(|mut document| destination.translate(verb, &mut document).map(|()| document.to_bytes()));
        translated.map(|bytes| String::from_utf8(bytes.into()).unwrap()).map_err(|error| error.code.as_u16())
    }

    #[test]
    fn names_version_and_annotation_go_back_to_native() {
        let version = version_on("east", "uid");
        let yaml = format!(
            "metadata: {{name: web@east, namespace: n@east, resourceVersion: {version}, \
             annotations: {{{CLUSTER_KEY}: east, a: b}}}}"
        );
        let expected =
            json!({"metadata": {"name": "web", "namespace": "n", "resourceVersion": "42", "annotations": {"a": "b"}}});
        assert_eq!(translate(Verb::Patch, "application/apply-patch+yaml", yaml), Ok(expected.to_string()));

        let options = json!({"preconditions": {"resourceVersion": version}});
        assert_eq!(translate(Verb::Delete, "", options).unwrap(), r#"{"preconditions":{"resourceVersion":"42"}}"#);
        assert_eq!(translate(Verb::Update, "", r#"{ "b": 1.50, "a": 1 }"#).unwrap(), r#"{ "b": 1.50, "a": 1 }"#);
    }

    #[test]
    fn json_patches_are_translated_step_by_step() {
        let patch = json!([
            {"op": "test", "path": "/metadata/resourceVersion", "value": version_on("east", "uid")},
            {"op": "remove", "path": "/metadata/annotations/flagship.dev~1cluster"},
            {"op": "add", "path": "/metadata/annotations", "value": {CLUSTER_KEY: "east", "a": "b"}},
            {"op": "add", "path": "/data/name", "value": "web@east"},
        ]);
        let expected = json!([
            {"op": "test", "path": "/metadata/resourceVersion", "value": "42"},
            {"op": "add", "path": "/metadata/annotations", "value": {"a": "b"}},
            {"op": "add", "path": "/data/name", "value": "web@east"},
        ]);
        assert_eq!(translate(Verb::Patch, "application/json-patch+json", patch), Ok(expected.to_string()));
    }

    #[test]
    fn references_go_back_to_native_in_objects_and_in_patches_and_may_not_name_another_member() {
        let bindings = Resource {
            group: "rbac.authorization.k8s.io".into(),
            plural: "rolebindings".into(),
            ..Resource::default()
        };
        let manifest = |suffix: &str| json!({"metadata": {"name": format!("a{suffix}")}, "subjects": [{"name": "ann@east", "namespace": format!("n{suffix}")}]});
        let object = |suffix: &str| {
            let mut object = manifest(suffix);
            object["metadata"]["annotations"] =
                json!({crate::api::keys::LAST_APPLIED: format!("{}\n", manifest(suffix))});
            object
        };
        let patch = |suffix: &str| {
            json!([
                {"op": "add", "path": "/subjects/-", "value": {"namespace": format!("n{suffix}")}},
                {"op": "add", "path": "/metadata/ownerReferences/0/name", "value": format!("o{suffix}")},
                {"op": "add", "path": "/metadata/labels/a~1b", "value": format!("l{suffix}")},
                {"op": "add", "path": "/data//", "value": "d@east"},
            ])
        };
        for body in [&object as &dyn Fn(&str) -> Value, &patch] {
            assert_eq!(translate_for(&bindings, Verb::Patch, "", body("@east")), Ok(body("").to_string()));
            assert_eq!(translate_for(&bindings, Verb::Patch, "", body("@west")), Err(400));
        }
    }

    #[test]
    fn numbers_keep_their_values() {
        let body =
            |name| format!(r#"{{"a":[0.9333333333333333,9007199254740993,-2.5e-7],"metadata":{{"name":"{name}"}}}}"#);
        assert_eq!(translate(Verb::Update, "", body("web@east")), Ok(body("web")));
        let yaml = translate(Verb::Patch, "application/apply-patch+yaml", "a: 0644\nmetadata: {name: web@east}");
        assert_eq!(yaml.unwrap(), r#"{"a":420,"metadata":{"name":"web"}}"#);
    }

    #[test]
    fn what_was_read_from_another_cluster_conflicts() {
        for metadata in [
            json!({"resourceVersion": version_on("west", "uid")}),
            json!({"resourceVersion": version_on("east", "rebuilt")}),
            json!({"resourceVersion": "f1-garbage"}),
            json!({"resourceVersion": "42", "annotations": {CLUSTER_KEY: "west"}}),
        ] {
            assert_eq!(translate(Verb::Update, "application/json", json!({"metadata": metadata})), Err(409));
        }
    }
}
