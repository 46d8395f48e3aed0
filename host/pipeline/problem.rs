//! Every way in which a part can fail, with what follows from it and what mends it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::{label_of_whole, shell_word, word};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PartKind {
    Sink,
    Plugin,
    Database,
    Table,
    /// Whatever says which units there are.
    Server,
}

/// Something that can fail by itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Part {
    pub kind: PartKind,
    pub name: String,
}

impl PartKind {
    pub fn named(self, name: &str) -> Part {
        Part { kind: self, name: name.into() }
    }
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the {} {}", word(&self.kind), self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    SourceUnreachable,
    SourceRefused,
    TableUnreadable,
    StateUnwritable,
    PlanRefused,
    Unavailable,
    NoAnswer,
    PluginFailedOnRow,
    PluginFailed,
    RowRejected,
    SinkFailed,
    LostReceipt,
    ForeignReceipt,
    TakenOver,
    DamagedEntry,
    TooManyDeadLetters,
    StaleCopy,
    UnitFailed,
    NotReady,
}

struct Policy {
    /// Whether it is tried again unasked. Otherwise it is `on-failure`'s to deal with.
    retries: bool,
    /// For the routes that anybody can read, where the error itself could show a row.
    summary: Option<&'static str>,
    /// With `{pipeline}`, `{whole}` where that must name no unit, `{name}`, and `{go on}` for the command that carries on.
    remedy: &'static str,
}

impl Cause {
    fn policy(self) -> Policy {
        use Cause::*;
        let (retries, summary, remedy) = match self {
            SourceUnreachable => (true, None, ""),
            SourceRefused => (false, None, "Mend that, then run: {reload}"),
            // The source gives the remedy.
            TableUnreadable => (false, None, ""),
            StateUnwritable => (false, None, "Nothing is lost. Free some space in the state folder, then run: {go on}"),
            PlanRefused => (false, None, "Once that is mended, run: {reload}"),
            Unavailable => (true, Some("it failed in a way that may pass"), ""),
            NoAnswer => (true, Some("it is not answering"), ""),
            PluginFailedOnRow => (
                false,
                Some("it failed on a row"),
                "Nothing is lost. Mend the plugin or set on-error = \"dead-letter\", then run: {reload}\n\
                 Or, if it has an earlier version, go back to that: lsnpipe plugin rollback {whole} {name}",
            ),
            PluginFailed => (false, Some("it failed"), "Nothing is lost. Mend it, then run: {reload}"),
            RowRejected => (
                false,
                Some("its target rejected a row"),
                "Nothing is lost. Mend the target, then run: {go on}\n\
                 Or set on-error = \"dead-letter\", then run: {reload}",
            ),
            SinkFailed => {
                (false, Some("it failed"), "Nothing is lost. Mend its target or its settings, then run: {reload}")
            }
            LostReceipt => (
                false,
                None,
                "Restore the target, or fill it again: lsnpipe resync {pipeline} --sink {name}\n\
                 To move to another target, stop the host before that. \
                 Or give the sink a new `name`, with start = \"snapshot\" and an empty target",
            ),
            ForeignReceipt => (
                false,
                None,
                "Stop any other host with this pipeline's name, or restore the matching copy. \
                 Or give the sink a new `name`, with start = \"snapshot\" and an emptied target\n\
                 Or stop this host, and go on from what the targets hold: lsnpipe recover {pipeline}",
            ),
            TakenOver => (false, None, "If no other host is running: lsnpipe recover {pipeline}"),
            DamagedEntry => (false, None, "Read its tables again: lsnpipe resync {pipeline} --sink {name}"),
            TooManyDeadLetters => (
                false,
                None,
                "Mend what rejects them, then run: lsnpipe dead-letters replay {pipeline}\n\
                 Or drop them: lsnpipe dead-letters drop {pipeline} --all",
            ),
            NotReady => (
                true,
                None,
                "It joins by itself once it can be read. To see more: lsnpipe check {pipeline} --database {name}",
            ),
            UnitFailed => (false, Some("it could not run"), "The others go on. Mend that, then run: {go on}"),
            StaleCopy => (
                false,
                None,
                "Make it right: lsnpipe resync {pipeline} --stale --sink {name}\n\
                 Or keep it as it is: lsnpipe resync {pipeline} --stale --sink {name} --accept",
            ),
        };
        Policy { retries, summary, remedy }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub cause: Cause,
    /// The whole error, which can hold row data.
    pub detail: String,
    /// Goes before the cause's own remedy.
    pub advice: Option<String>,
    pub retry_after: Option<Duration>,
}

impl Problem {
    pub fn new(cause: Cause, detail: impl std::fmt::Display) -> Self {
        Problem { cause, detail: format!("{detail:#}"), advice: None, retry_after: None }
    }

    pub fn retries(&self) -> bool {
        self.cause.policy().retries
    }

    /// The cause with no row data in it. Of what a plugin said, only an HTTP status is kept.
    pub fn summary(&self) -> String {
        let Some(summary) = self.cause.policy().summary else { return self.detail.clone() };
        let status =
            self.detail.split_once("the server answered ").and_then(|(_, rest)| rest.get(..3)?.parse::<u16>().ok());
        status.map_or(summary.into(), |status| format!("{summary}: the server answered {status}"))
    }

    /// `pipeline` is already fit for a shell. A host that is exiting can't be resumed or reloaded.
    pub fn remedy(&self, pipeline: &str, part: &Part, exiting: bool) -> String {
        let (go_on, reload) = match exiting {
            true => ("lsnpipe run {whole}", "lsnpipe run {whole}"),
            false => ("lsnpipe resume {pipeline} {name}", "lsnpipe reload {whole}"),
        };
        let usual = self.cause.policy().remedy.replace("{go on}", go_on).replace("{reload}", reload);
        let named = |piece: &str| piece.replace("{name}", &shell_word(&part.name));
        let filled = |piece: &str| piece.split("{whole}").map(named).collect::<Vec<_>>().join(label_of_whole(pipeline));
        let usual = usual.split("{pipeline}").map(filled).collect::<Vec<_>>().join(pipeline);
        self.advice.iter().cloned().chain(Some(usual).filter(|usual| !usual.is_empty())).collect::<Vec<_>>().join("\n")
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.detail)
    }
}

/// An error that is one part's.
#[derive(Debug)]
pub struct Failed(pub Part, pub Problem);

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.1.fmt(f)
    }
}

impl std::error::Error for Failed {}
