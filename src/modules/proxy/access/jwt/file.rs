//! Kubernetes' AuthenticationConfiguration, without its CEL expressions.

use std::collections::HashSet;

use http::Uri;
use serde::{Deserialize, de::IgnoredAny};

const API_VERSIONS: [&str; 3] =
    ["apiserver.config.k8s.io/v1", "apiserver.config.k8s.io/v1beta1", "apiserver.config.k8s.io/v1alpha1"];
const MAX_ISSUERS: usize = 64;
const NO_CEL: &str = "flagship does not evaluate CEL; use claim, with prefix or requiredValue";

#[derive(Debug, thiserror::Error)]
pub enum InvalidFile {
    #[error("it is not an AuthenticationConfiguration: {0}")]
    Syntax(String),
    #[error("{field}: {problem}")]
    Field { field: String, problem: &'static str },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct File {
    api_version: String,
    kind: String,
    #[serde(default)]
    jwt: Vec<Authenticator>,
    /// Whatever it says, the proxy serves nobody without a login.
    #[serde(rename = "anonymous")]
    _anonymous: Option<IgnoredAny>,
}

/// One entry of `jwt`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Authenticator {
    pub issuer: IssuerConfig,
    pub claim_validation_rules: Vec<ClaimRule>,
    pub claim_mappings: ClaimMappings,
    user_validation_rules: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct IssuerConfig {
    pub url: String,
    #[serde(rename = "discoveryURL")]
    pub discovery_url: String,
    /// As PEM. Empty for the system's roots.
    pub certificate_authority: String,
    pub audiences: Vec<String>,
    audience_match_policy: String,
    /// It is about an API server's own networks.
    #[serde(rename = "egressSelectorType")]
    _egress_selector_type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ClaimRule {
    pub claim: String,
    pub required_value: String,
    expression: String,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClaimMappings {
    pub username: Mapping,
    pub groups: Mapping,
    pub uid: Mapping,
    extra: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mapping {
    /// Empty if nothing is mapped.
    pub claim: String,
    prefix: Option<String>,
    expression: String,
}

impl Mapping {
    pub fn prefixed(&self, name: &str) -> String {
        format!("{}{name}", self.prefix.as_deref().unwrap_or_default())
    }
}

pub fn is_https_url(text: &str) -> bool {
    let is_plain = |url: Uri| {
        url.scheme_str() == Some("https") && url.authority().is_some_and(|host| !host.as_str().contains('@'))
    };
    text.parse().is_ok_and(is_plain)
}

/// The file's authenticators. It refuses what an API server would, and what needs CEL.
pub fn parse(text: &str) -> Result<Vec<Authenticator>, InvalidFile> {
    let options = serde_saphyr::options! { with_snippet: false };
    let file: File =
        serde_saphyr::from_str_with_options(text, options).map_err(|error| InvalidFile::Syntax(error.to_string()))?;
    ensure(API_VERSIONS.contains(&&*file.api_version), "apiVersion", "must be apiserver.config.k8s.io/v1")?;
    ensure(file.kind == "AuthenticationConfiguration", "kind", "must be AuthenticationConfiguration")?;
    ensure(file.jwt.len() <= MAX_ISSUERS, "jwt", "may have at most 64 entries")?;
    for (index, entry) in file.jwt.iter().enumerate() {
        let at = format!("jwt[{index}]");
        entry.issuer.validate(&format!("{at}.issuer"))?;
        entry.validate_claims(&at)?;
    }
    ensure(
        are_distinct(file.jwt.iter().map(|entry| &entry.issuer.url)),
        "jwt",
        "two entries have the same issuer.url",
    )?;
    let discovery_urls = file.jwt.iter().map(|entry| &entry.issuer.discovery_url).filter(|url| !url.is_empty());
    ensure(are_distinct(discovery_urls), "jwt", "two entries have the same issuer.discoveryURL")?;
    Ok(file.jwt)
}

impl IssuerConfig {
    fn validate(&self, at: &str) -> Result<(), InvalidFile> {
        let is_usable = |url: &str| is_https_url(url) && !url.contains(['?', '#']);
        let url_problem = "must be an https URL with no user name, query or fragment";
        ensure(is_usable(&self.url), &format!("{at}.url"), url_problem)?;
        if !self.discovery_url.is_empty() {
            let field = format!("{at}.discoveryURL");
            ensure(is_usable(&self.discovery_url), &field, url_problem)?;
            ensure(
                self.discovery_url.trim_end_matches('/') != self.url.trim_end_matches('/'),
                &field,
                "must differ from url",
            )?;
        }
        let has_audiences = !self.audiences.is_empty() && self.audiences.iter().all(|audience| !audience.is_empty());
        ensure(
            has_audiences && are_distinct(&self.audiences),
            &format!("{at}.audiences"),
            "must list one or more, each once",
        )?;
        let has_policy = self.audience_match_policy == "MatchAny"
            || (self.audience_match_policy.is_empty() && self.audiences.len() == 1);
        ensure(
            has_policy,
            &format!("{at}.audienceMatchPolicy"),
            "must be MatchAny, and may be left out only for one audience",
        )
    }
}

impl Authenticator {
    fn validate_claims(&self, at: &str) -> Result<(), InvalidFile> {
        for (index, rule) in self.claim_validation_rules.iter().enumerate() {
            let at = format!("{at}.claimValidationRules[{index}]");
            ensure(rule.expression.is_empty(), &format!("{at}.expression"), NO_CEL)?;
            ensure(!rule.claim.is_empty() && rule.message.is_empty(), &at, "must have a claim, and no message")?;
        }
        let claims = self.claim_validation_rules.iter().map(|rule| &rule.claim);
        ensure(are_distinct(claims), &format!("{at}.claimValidationRules"), "two rules are about the same claim")?;
        ensure(self.user_validation_rules.is_empty(), &format!("{at}.userValidationRules[0].expression"), NO_CEL)?;

        let ClaimMappings { username, groups, uid, extra } = &self.claim_mappings;
        ensure(extra.is_empty(), &format!("{at}.claimMappings.extra[0].valueExpression"), NO_CEL)?;
        for (name, mapping) in [("username", username), ("groups", groups), ("uid", uid)] {
            let at = format!("{at}.claimMappings.{name}");
            ensure(mapping.expression.is_empty(), &format!("{at}.expression"), NO_CEL)?;
            if name == "uid" {
                ensure(mapping.prefix.is_none(), &format!("{at}.prefix"), "a UID takes none")?;
            } else if !mapping.claim.is_empty() {
                ensure(mapping.prefix.is_some(), &format!("{at}.prefix"), "must be given; write \"\" for none")?;
            }
        }
        ensure(!username.claim.is_empty(), &format!("{at}.claimMappings.username.claim"), "must be given")
    }
}

pub fn ensure(holds: bool, field: &str, problem: &'static str) -> Result<(), InvalidFile> {
    if holds { Ok(()) } else { Err(InvalidFile::Field { field: field.to_owned(), problem }) }
}

fn are_distinct<'a>(texts: impl IntoIterator<Item = &'a String>) -> bool {
    let mut seen = HashSet::new();
    texts.into_iter().all(|text| seen.insert(text))
}

#[test]
fn each_fault_is_named_by_its_field() {
    let good = "apiVersion: apiserver.config.k8s.io/v1\nkind: AuthenticationConfiguration\njwt:\n\
        - issuer: {url: 'https://a.example/b', audiences: [x]}\n  claimMappings: {username: {claim: sub, prefix: ''}}\n";
    assert_eq!(parse(good).unwrap().len(), 1);
    for (from, to, named) in [
        (
            "claim: sub, prefix: ''",
            "expression: claims.sub",
            "jwt[0].claimMappings.username.expression: flagship does not",
        ),
        (", prefix: ''", "", "username.prefix: must be given"),
        ("''}", "''}, extra: [{key: a/b, valueExpression: x}]", "extra[0].valueExpression"),
        ("  claimM", "  userValidationRules: [{expression: x}]\n  claimM", "userValidationRules[0].expression"),
        ("  claimM", "  claimValidationRules: [{expression: x}]\n  claimM", "claimValidationRules[0].expression"),
        ("https:", "http:", "issuer.url"),
        ("[x]", "[x, y]", "audienceMatchPolicy"),
        ("[x]", "[]", "issuer.audiences"),
        ("audiences", "audience", "unknown field"),
        ("/v1", "/v2", "apiVersion"),
    ] {
        let error = parse(&good.replace(from, to)).err().expect(named).to_string();
        assert!(error.contains(named), "{error}");
    }
}
