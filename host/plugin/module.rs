//! A plugin's code, ready to instantiate: a component, or a script with its interpreter.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::linked::{HOW_TO_BUILD, Linked};
use super::role::Role;
use super::script::{Language, Script};

/// By hash, for as long as something uses them.
static LINKED: LazyLock<Mutex<HashMap<String, Weak<Linked>>>> = LazyLock::new(Mutex::default);
/// Kept for good, so that an edit costs only a new instance.
static INTERPRETERS: LazyLock<Mutex<HashMap<Language, Arc<Linked>>>> = LazyLock::new(Mutex::default);

pub struct Module {
    /// SHA-256, in hex.
    pub hash: String,
    pub role: Role,
    pub size: usize,
    pub(super) linked: Arc<Linked>,
    pub(super) script: Option<Script>,
}

impl Module {
    pub fn hash_of(bytes: &[u8]) -> String {
        hex::encode(Sha256::digest(bytes))
    }

    pub fn compile(bytes: &[u8], label: &str) -> Result<Arc<Module>> {
        let hash = Module::hash_of(bytes);
        let (linked, script) = match Script::unpack(bytes).with_context(|| format!("{label} is damaged"))? {
            None => (link(bytes, hash.clone(), label)?, None),
            Some((script, Some(sealed))) => (link(sealed, Module::hash_of(sealed), label)?, Some(script)),
            Some((script, None)) => (interpreter(script.language)?, Some(script)),
        };
        let role = match (&script, &linked.roles[..]) {
            (Some(script), _) => script.role,
            (None, &[role]) => role,
            _ => bail!(
                "{label} is not a plugin: it must export exactly one of filter, transform, deserializer and sink. {HOW_TO_BUILD}"
            ),
        };
        Ok(Arc::new(Module { hash, role, size: bytes.len(), linked, script }))
    }

    /// The contract version that it was built against.
    pub fn version(&self) -> &str {
        &self.linked.version
    }

    pub fn imports(&self) -> &[String] {
        &self.linked.imports
    }

    /// The full name of an interface of the contract, if it exports that.
    pub(super) fn export(&self, interface: &str) -> Option<&str> {
        self.linked.export(interface)
    }

    pub fn inspects(&self) -> bool {
        self.export("inspect").is_some()
    }

    pub fn sweeps(&self) -> bool {
        self.export("sweep").is_some()
    }

    pub fn may_keep_state(&self) -> bool {
        self.imports().iter().any(|name| name.contains("/state@"))
    }

    pub fn ticks(&self) -> bool {
        self.export("idle").is_some()
    }

    pub fn paces(&self) -> bool {
        self.export("pace").is_some()
    }
}

fn link(bytes: &[u8], hash: String, label: &str) -> Result<Arc<Linked>> {
    if let Some(linked) = LINKED.lock().get(&hash).and_then(Weak::upgrade) {
        return Ok(linked);
    }
    let linked = Arc::new(Linked::new(bytes, label)?);
    let mut known = LINKED.lock();
    known.retain(|_, linked| linked.strong_count() > 0);
    known.insert(hash, Arc::downgrade(&linked));
    Ok(linked)
}

fn interpreter(language: Language) -> Result<Arc<Linked>> {
    if let Some(linked) = INTERPRETERS.lock().get(&language) {
        return Ok(linked.clone());
    }
    let linked = Arc::new(Linked::new(&language.interpreter()?, "the interpreter")?);
    Ok(INTERPRETERS.lock().entry(language).or_insert(linked).clone())
}
