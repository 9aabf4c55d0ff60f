//! Reads the config file.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::clusters::{self, StaticCluster};
use super::options::Options;
use super::read::{MAX_CONFIG_BYTES, read_file};
use super::routes::{self, StaticRoute};
use super::yaml_limits;
use crate::routing::spelling;
use crate::telemetry::text::{is_hidden, shortened};

#[derive(Default)]
pub(super) struct File {
    pub(super) options: Options,
    pub(super) routes: Vec<StaticRoute>,
    pub(super) clusters: Vec<StaticCluster>,
}

impl File {
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let bytes =
            read_file(path, MAX_CONFIG_BYTES).with_context(|| path.display().to_string())?;
        Ok(Self::parse(path, &bytes)?)
    }

    pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<Self, FileError> {
        let error_at = |line, cause| FileError { path: path.into(), line, cause: shortened(cause) };
        let text = str::from_utf8(bytes).map_err(|error| {
            let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
            error_at(Some(line as u64), "the file is not UTF-8 text; save it as UTF-8".into())
        })?;

        yaml_limits::check(text).map_err(|(line, excess)| {
            error_at(Some(line), explained(&excess.to_string(), Some(line), text))
        })?;
        // The loader's own limits would stop at a few thousand routes.
        let settings = serde_saphyr::options! {
            budget: None,
            alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: usize::MAX },
            emit_comments: false,
            with_snippet: false,
        };
        let options: Option<Options> = serde_saphyr::from_str_with_options(text, settings)
            .map_err(|error| {
                let (line, cause) = line_and_cause(&error);
                error_at(line, explained(&cause, line, text))
            })?;
        let Some(mut options) = options else {
            return Err(error_at(
                None,
                "the file is empty; write `routes: []` for no routes".into(),
            ));
        };

        let entries = std::mem::take(&mut options.routes);
        let routes = routes::from_entries(entries, &path.display().to_string().into())
            .map_err(|(line, cause)| error_at(Some(line), cause))?;
        let clusters = clusters::from_entries(std::mem::take(&mut options.clusters), &routes, path)
            .map_err(|(line, cause)| error_at(Some(line), cause))?;
        Ok(Self { options, routes, clusters })
    }
}

/// The parser only knows roughly where a refused value is, so `Text` starts its messages with the
/// exact line. That line wins over the parser's.
fn line_and_cause(error: &serde_saphyr::Error) -> (Option<u64>, String) {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    if let Some(rest) = message.strip_prefix("line ")
        && let Some((line, cause)) = rest.split_once(": ")
        && let Ok(line) = line.parse()
    {
        return (Some(line), cause.into());
    }
    (error.location().map(|location| location.line()), message.into())
}

/// Rewords the parser's terms, and points out what can't be seen in an editor.
fn explained(cause: &str, line: Option<u64>, text: &str) -> String {
    let at_fault = (1..).zip(text.lines()).find(|(number, _)| Some(*number) == line);
    if at_fault.is_some_and(|(_, text)| has_unquoted_template(text)) {
        return format!("{cause}; put quotes around a value that has {{namespace}} in it");
    }
    if let Some(hint) = at_fault.and_then(|(_, text)| quoting_hint(text)) {
        return format!("{cause}; {hint}");
    }
    let cause = match cause {
        "expected mapping start" => "expected `key: value`; a comment starts with #",
        "expected sequence start" => "expected a list, such as [a, b]",
        other => other,
    };
    let is_unusual = |character: &char| !character.is_ascii() && is_hidden(*character);
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let before_comment = line.split('#').next().unwrap_or(line);
        if let Some(character) = before_comment.chars().find(is_unusual) {
            let code = u32::from(character);
            let what =
                if character.is_whitespace() { "is not a plain space" } else { "is invisible" };
            return format!("{cause} (line {number} has U+{code:04X}, which {what})");
        }
    }
    with_nearest_key(cause).unwrap_or_else(|| cause.into())
}

/// The parser lists every key that it knows, which at the top level are some fifty.
fn with_nearest_key(cause: &str) -> Option<String> {
    let (key, known) = cause.strip_prefix("unknown field `")?.split_once("`, expected ")?;
    let known = known.trim_start_matches("one of ").split(|it: char| !it.is_alphanumeric());
    let meant = spelling::nearest(&key.replace(['-', '_'], ""), known)?;
    Some(format!("unknown field `{key}`; did you mean `{meant}`?"))
}

/// YAML reads a leading `*` as an alias, and the brackets of an IPv6 address as a list.
fn quoting_hint(line: &str) -> Option<&'static str> {
    let words = || line.split('#').take(1).flat_map(|code| code.split([' ', ',']));
    if words().any(|word| word.trim_start_matches('[').starts_with("*.")) {
        return Some("put quotes around a name that begins with *");
    }
    let is_ipv6 =
        |word: &str| word.starts_with('[') && word.contains("]:") && !word.contains(['"', '\'']);
    words().any(is_ipv6).then_some(r#"put quotes around an IPv6 address, as in ["[::]:9142"]"#)
}

/// YAML reads the braces as a map, at the start of a value and anywhere between `[` and `]`.
fn has_unquoted_template(line: &str) -> bool {
    line.split_once("{namespace}").is_some_and(|(before, _)| {
        let is_quoted = before.matches(['"', '\'']).count() % 2 == 1;
        !is_quoted && !before.contains('#') && (before.ends_with(' ') || before.contains('['))
    })
}

#[derive(Debug, thiserror::Error)]
pub(crate) struct FileError {
    path: PathBuf,
    line: Option<u64>,
    cause: String,
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}: line {line}: {}", self.path.display(), self.cause),
            None => write!(f, "{}: {}", self.path.display(), self.cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::collection::vec;
    use proptest::prelude::*;

    fn parse(text: &[u8]) -> Result<Vec<StaticRoute>, String> {
        let file = File::parse(Path::new("f.yaml"), text);
        file.map(|file| file.routes).map_err(|error| error.to_string())
    }

    #[test]
    fn untidy_files_mean_the_same() {
        let tidy = parse(b"routes:\n- host: a.test\n  backends: [192.0.2.1:1]\n").unwrap();
        assert_eq!(tidy.len(), 1);
        for text in [
            "\u{feff}routes:\r\n- host: a.test\r\n  backends: [192.0.2.1:1]\r\n",
            "# note\n---\nroutes:  \n\n  - host :  A.Test.  # why\n    backends: [ ' 192.0.2.1:1 ', ]",
            "{\n\t\"routes\": [{\"host\": \"a.test\", \"backends\": [\"192.0.2.1:1\"]}]\n}",
        ] {
            assert_eq!(parse(text.as_bytes()).as_ref(), Ok(&tidy), "{text:?}");
        }
        assert_eq!(parse(b"routes: []"), Ok(vec![]));
    }

    #[test]
    fn a_count_may_be_quoted_or_written_as_any_whole_number() {
        for count in ["5000", "'5000'", "5000.0", "5e3", "+5_000", "0x1388"] {
            let text =
                format!("maxConnections: {count}\ntenants: {{a: {{maxConnections: {count}}}}}");
            let options = File::parse(Path::new("f.yaml"), text.as_bytes()).unwrap().options;
            assert_eq!(options.max_connections.map(usize::from), Some(5000), "{count}");
            assert_eq!(options.tenants["a"].max_connections, Some(5000), "{count}");
        }
    }

    #[test]
    fn errors_name_the_file_the_line_and_the_cause() {
        let route = "routes:\n- host: a.test\n  backends: [a:1]\n";
        for (text, expected) in [
            ("", "f.yaml: the file is empty"),
            ("# nothing\n", "f.yaml: the file is empty"),
            ("routes:\n- port: 70000", "f.yaml: line 2: \"70000\" is not a port"),
            ("\nworkers: 0", "f.yaml: line 2: 0 is not a count: "),
            ("\nmaxConnections: N/A", "f.yaml: line 2: \"N/A\" is not a count: "),
            ("tenants:\n  a: {maxRate: 1.5}", "f.yaml: line 2: 1.5 is not a count: "),
            ("listen: 192.0.2.1:1", "f.yaml: line 1: expected a list"),
            ("// note\n{}", "f.yaml: line 1: expected `key: value`"),
            ("routes:\n", "f.yaml: line 1: `routes` has no value"),
            (
                "workers: 1\nworker: 2",
                "f.yaml: line 2: unknown field `worker`; did you mean `workers`?",
            ),
            (
                "drain-delay: 1s",
                "f.yaml: line 1: unknown field `drain-delay`; did you mean `drainDelay`?",
            ),
            ("tenants: {a: {}, ' a': {}}", "f.yaml: line 1: duplicate tenant \"a\""),
            ("workers: 1\ndrainDelay: 15", "f.yaml: line 2: \"15\" is not a duration"),
            ("workers: 1\nworkers: 2", "f.yaml: line 2: duplicate"),
            (&format!("{route}  tennant: x"), "f.yaml: line 4: unknown field `tennant`"),
            (
                &format!("{route}- host: A.test.\n  backends: [b:1]"),
                "f.yaml: line 4: duplicate route a.test, first given on line 2",
            ),
            (&format!("{route}- backends: [b:1]"), "f.yaml: line 4: a route needs"),
            (&format!("{route}- host: b\n  backends: []"), "f.yaml: line 4: b has no backends"),
            (
                &format!("{route}- host: b\n  backends:\n  - b:1\n  - b"),
                "f.yaml: line 7: \"b\" is not a backend",
            ),
            (&format!("{route}- host: b\n  backends: [b:1"), "f.yaml: line 5: "),
            (&format!("{route}---\n{route}"), "f.yaml: line 5: "),
        ] {
            let error = parse(text.as_bytes()).unwrap_err();
            assert!(error.starts_with(expected) && !error.contains('\n'), "{text:?}: {error}");
        }
        for text in ["\nworkers:\u{a0}1", "routes:\n\u{a0} - host: a"] {
            assert!(parse(text.as_bytes()).unwrap_err().contains("line 2 has U+00A0"), "{text:?}");
        }
        assert!(parse("work\u{200b}ers: 1".as_bytes()).unwrap_err().contains("U+200B"));
        assert!(parse(b"a: 1\n\xff").unwrap_err().contains("line 2: the file is not UTF-8"));
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_damaged_file_is_read_or_refused_by_name(
            damage in vec((any::<prop::sample::Index>(), 9..127u8), 1..6),
        ) {
            let mut text = include_bytes!("../../tests/fixtures/config-v1.yaml").to_vec();
            for (at, byte) in damage {
                *at.get_mut(&mut text) = byte;
            }
            match parse(&text) {
                Ok(routes) => prop_assert!(routes.iter().all(|route| !route.backends.is_empty())),
                Err(error) => prop_assert!(error.starts_with("f.yaml: "), "{error}"),
            }
        }
    }
}
