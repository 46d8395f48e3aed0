//! Why a target refused, in the three kinds that the plugin contract has.

#[derive(Clone, Copy, PartialEq)]
pub enum FailureKind {
    Transient,
    Rejected,
    Fatal,
}

pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    pub row: Option<u32>,
}

impl Failure {
    pub fn fatal(message: impl Into<String>) -> Self {
        Failure { kind: FailureKind::Fatal, message: message.into(), row: None }
    }

    pub fn rejected(message: impl Into<String>) -> Self {
        Failure { kind: FailureKind::Rejected, ..Failure::fatal(message) }
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Failure { kind: FailureKind::Transient, ..Failure::fatal(message) }
    }

    #[cfg(not(all(feature = "kafka", feature = "lake", feature = "mysql", feature = "postgres")))]
    pub fn not_built(feature: &str) -> Self {
        Failure::fatal(format!(
            "this lsnpipe was built without the `{feature}` feature. Install it with its default ones"
        ))
    }
}
