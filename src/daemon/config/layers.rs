//! Layering config sources, and remembering which one set what.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use figment::{
    Figment,
    error::Kind,
    providers::{Format, Serialized, Toml},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::util::{
    config::Invalid,
    text::{NotText, decode},
};

const MAX_FILE_BYTES: u64 = 1 << 20;
const DEFAULT_SOURCE: &str = "default";
const MAX_KEY_DEPTH: usize = 16;

/// Why the config cannot be used. No variant quotes a value, which may be a secret.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot use the config file {}", path.display())]
    File { path: PathBuf, source: ConfigFileError },
    #[error("--set takes section.key=value, such as proxy.member_timeout=10s")]
    MalformedFlag,
    #[error("{origin} nests deeper than any key does")]
    TooDeep { origin: String },
    #[error("unknown key {key} (from {origin}); {advice}")]
    UnknownKey { key: String, origin: String, advice: String },
    #[error("bad value for {key} (from {origin}): {problem}")]
    BadValue { key: String, origin: String, problem: String },
}

/// What is wrong with a config file. The parsers' own errors are not kept, since they quote the line.
#[derive(Debug, thiserror::Error)]
pub enum ConfigFileError {
    #[error(transparent)]
    Read(#[from] std::io::Error),
    #[error("it is larger than the limit of 1 MiB")]
    TooLarge,
    #[error(transparent)]
    Encoding(#[from] NotText),
    #[error("invalid YAML: {0}")]
    Yaml(String),
    #[error("invalid TOML at line {line}: {message}")]
    Toml { line: usize, message: String },
    #[error("expected sections such as `proxy:`; a TOML file's name must end in .toml")]
    NoSections,
}

/// The values of one file, variable or flag.
struct Layer {
    source: String,
    values: Value,
}

/// Files, then environment variables, then `--set` flags. Later layers win; lists are replaced whole.
pub struct Layers(Vec<Layer>);

/// One effective value.
pub struct Setting {
    pub key: String,
    pub value: Value,
    pub source: String,
}

impl Layers {
    pub fn read(
        files: &[PathBuf],
        environment: impl Iterator<Item = (String, String)>,
        flags: &[String],
    ) -> Result<Self, ConfigError> {
        let mut layers = files.iter().map(|path| Layer::from_file(path)).collect::<Result<Vec<_>, _>>()?;
        let mut variables: Vec<_> = environment.collect();
        variables.sort();
        for (name, text) in variables {
            // Kubernetes injects FLAGSHIP_PORT and the like for a Service of that name.
            if let Some(key) = name.strip_prefix("FLAGSHIP_").filter(|key| key.contains("__")) {
                layers.push(Layer::from_text(
                    format!("environment variable {name}"),
                    &key.to_lowercase().replace("__", "."),
                    &text,
                )?);
            }
        }
        for flag in flags {
            let (key, text) = flag.split_once('=').ok_or(ConfigError::MalformedFlag)?;
            layers.push(Layer::from_text(format!("--set {key}"), key.trim(), text)?);
        }
        Ok(Self(layers))
    }

    pub fn extract<C>(&self, validate: impl Fn(&C) -> Result<(), Invalid>) -> Result<C, ConfigError>
    where
        C: Default + DeserializeOwned + Serialize,
    {
        let figment =
            self.0.iter().fold(Figment::new(), |figment, layer| figment.merge(Serialized::defaults(&layer.values)));
        // Lossy, because variables and flags are text whatever type their key has.
        let config = figment.extract_lossy().map_err(|error| self.explain(error, &json!(C::default())))?;
        validate(&config).map_err(|Invalid { key, problem }| self.bad_value(&key, &problem))?;
        Ok(config)
    }

    /// Every value of `config` as it serializes, which hides secrets.
    pub fn settings(&self, config: &impl Serialize) -> Vec<Setting> {
        let setting = |(key, value): (String, &Value)| Setting {
            source: self.source_of(&key).to_owned(),
            key,
            value: value.clone(),
        };
        leaves(&json!(config), "").into_iter().map(setting).collect()
    }

    pub fn sets(&self, key: &str) -> bool {
        self.source_of(key) != DEFAULT_SOURCE
    }

    fn source_of(&self, key: &str) -> &str {
        let pointer = format!("/{}", key.replace('~', "~0").replace('/', "~1").replace('.', "/"));
        let sets_it = |layer: &&Layer| layer.values.pointer(&pointer).is_some() || layer.values.get(key).is_some();
        self.0.iter().rfind(sets_it).map_or(DEFAULT_SOURCE, |layer| &layer.source)
    }

    fn bad_value(&self, key: &str, problem: &str) -> ConfigError {
        ConfigError::BadValue {
            key: key.to_owned(),
            origin: self.source_of(key).to_owned(),
            problem: problem.to_owned(),
        }
    }

    fn explain(&self, error: figment::Error, defaults: &Value) -> ConfigError {
        let key = error.path.join(".");
        let problem = match error.kind {
            Kind::UnknownField(_, siblings) => {
                let origin = self.source_of(&key).to_owned();
                return ConfigError::UnknownKey { origin, advice: advice(&key, siblings, defaults), key };
            }
            Kind::UnknownVariant(_, known) => format!("must be one of {}", known.join(", ")),
            // figment's own text quotes the value, which may be a secret.
            Kind::InvalidType(_, wanted) | Kind::InvalidValue(_, wanted) if wanted.starts_with("struct") => {
                format!("it is a section, not a value; {}", advice(&key, &[], defaults))
            }
            Kind::InvalidType(_, wanted) | Kind::InvalidValue(_, wanted) => match wanted.as_str() {
                "a sequence" => "expected a list, such as [a, b]".to_owned(),
                "a boolean" => "expected true or false".to_owned(),
                wanted => format!("expected {wanted}"),
            },
            other => other.to_string(),
        };
        self.bad_value(&key, &problem)
    }
}

/// Names the valid key that is nearest to `wrong`, whether that was mistyped or put in the wrong section.
fn advice(wrong: &str, siblings: &[&str], defaults: &Value) -> String {
    let mut valid: Vec<String> = leaves(defaults, "").into_iter().map(|(key, _)| key).collect();
    valid.extend(valid.clone().iter().filter_map(|key| Some(key.rsplit_once('.')?.0.to_owned())));
    // The defaults have nothing inside lists and optional sections.
    let section = wrong.rfind('.').map_or("", |dot| &wrong[..=dot]);
    valid.extend(siblings.iter().map(|name| format!("{section}{name}")));
    valid.retain(|key| key != wrong);
    let last_part = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let closeness = |key: &str| {
        strsim::normalized_damerau_levenshtein(key, wrong)
            + strsim::jaro_winkler(&last_part(key), &last_part(wrong))
            + f64::from(key.strip_prefix(wrong).is_some_and(|rest| rest.starts_with('.')))
    };
    let nearest = valid.iter().max_by(|a, b| closeness(a).total_cmp(&closeness(b)));
    format!("the nearest valid key is {}", nearest.map_or("", String::as_str))
}

fn leaves<'a>(value: &'a Value, prefix: &str) -> Vec<(String, &'a Value)> {
    match value {
        Value::Object(section) if !section.is_empty() => {
            section.iter().flat_map(|(key, value)| leaves(value, &format!("{prefix}{key}."))).collect()
        }
        leaf => vec![(prefix.trim_end_matches('.').to_owned(), leaf)],
    }
}

impl Layer {
    fn from_file(path: &Path) -> Result<Self, ConfigError> {
        let values = read_values(path).map_err(|source| ConfigError::File { path: path.to_owned(), source })?;
        Ok(Self { source: path.display().to_string(), values })
    }

    /// Only lists and maps are parsed, so that a value such as `007` or `no` stays the text it was.
    fn from_text(source: String, key: &str, text: &str) -> Result<Self, ConfigError> {
        if key.split('.').count() > MAX_KEY_DEPTH {
            return Err(ConfigError::TooDeep { origin: source });
        }
        let parsed = text.starts_with(['[', '{']).then(|| parse_yaml(text).ok()).flatten();
        let value = parsed.unwrap_or_else(|| text.into());
        Ok(Self { source, values: key.rsplit('.').fold(value, |inner, name| json!({name: inner})) })
    }
}

fn read_values(path: &Path) -> Result<Value, ConfigFileError> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(ConfigFileError::TooLarge);
    }
    let text = decode(&bytes)?;
    let is_toml = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"));
    let mut values = if is_toml { parse_toml(&text)? } else { parse_yaml(&text)? };
    drop_empty_sections(&mut values);
    match values {
        Value::Null => Ok(json!({})),
        Value::Object(_) => Ok(values),
        _ => Err(ConfigFileError::NoSections),
    }
}

/// A key with nothing after it, as when all its lines are commented out, sets nothing.
fn drop_empty_sections(values: &mut Value) {
    if let Value::Object(section) = values {
        section.retain(|_, value| !value.is_null());
        for value in section.values_mut() {
            drop_empty_sections(value);
        }
    }
}

/// Errors give the line but never quote it, since it may hold a secret.
fn parse_yaml(text: &str) -> Result<Value, ConfigFileError> {
    serde_saphyr::from_str_with_options(text, serde_saphyr::options! { with_snippet: false })
        .map_err(|error| ConfigFileError::Yaml(error.to_string()))
}

fn parse_toml(text: &str) -> Result<Value, ConfigFileError> {
    Toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        ConfigFileError::Toml { line: before.matches('\n').count() + 1, message: error.message().to_owned() }
    })
}
