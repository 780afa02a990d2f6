//! What a schema says of a value, without references or differences between drafts.

use indexmap::{IndexMap, IndexSet};
use serde_json::{Number, Value};

/// The default allows any value.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Shape {
    /// No value fits.
    pub(super) is_impossible: bool,
    /// Empty if it does not say.
    pub(super) types: IndexSet<String>,
    pub(super) description: Option<String>,
    /// Sentences for the constraints that some provider refuses as keywords.
    pub(super) notes: Vec<String>,
    pub(super) choices: Vec<Value>,
    pub(super) default: Option<Value>,
    pub(super) minimum: Option<Number>,
    pub(super) maximum: Option<Number>,
    pub(super) properties: IndexMap<String, Shape>,
    pub(super) required: IndexSet<String>,
    pub(super) others: Others,
    pub(super) items: Option<Box<Shape>>,
    /// If there are any, the value must also fit one of them.
    pub(super) branches: Vec<Shape>,
}

/// What an object may hold besides its listed properties.
#[derive(Clone, Default, PartialEq)]
pub(super) enum Others {
    /// Anything, as the schema does not say.
    #[default]
    Unstated,
    Nothing,
    Anything,
    Like(Box<Shape>),
}

impl Shape {
    /// Whether its types, and those of a branch, leave this one open.
    pub(super) fn may_be(&self, kind: &str) -> bool {
        let in_a_branch = self.branches.is_empty() || self.branches.iter().any(|branch| branch.may_be(kind));
        !self.is_impossible && (self.types.is_empty() || self.types.contains(kind)) && in_a_branch
    }

    /// Adds the demands of `other`, as `allOf` does. Where both make the same demand, its own holds.
    pub(super) fn and(&mut self, mut other: Self) {
        if !self.branches.is_empty() {
            other.fold_branches();
        }
        self.is_impossible |= other.is_impossible;
        if self.types.is_empty() {
            self.types = other.types;
        }
        if self.choices.is_empty() {
            self.choices = other.choices;
        }
        self.description = self.description.take().or(other.description);
        self.notes.extend(other.notes);
        self.default = self.default.take().or(other.default);
        self.minimum = self.minimum.take().or(other.minimum);
        self.maximum = self.maximum.take().or(other.maximum);
        self.items = self.items.take().or(other.items);
        for (name, property) in other.properties {
            self.properties.entry(name).or_default().and(property);
        }
        self.required.extend(other.required);
        if self.others == Others::Unstated || other.others == Others::Nothing {
            self.others = other.others;
        }
        self.branches.extend(other.branches);
    }

    /// Also allows what `other` does.
    pub(super) fn or(&mut self, other: Self) {
        if *self == other || other.is_impossible {
            return;
        }
        if self.is_impossible {
            *self = other;
        } else if !self.choices.is_empty() && !other.choices.is_empty() {
            self.choices.extend(other.choices);
            self.types.extend(other.types);
        } else {
            if !self.is_bare_union() {
                *self = Self { branches: vec![std::mem::take(self)], ..Self::default() };
            }
            if !self.branches.contains(&other) {
                self.branches.push(other);
            }
        }
    }

    fn is_bare_union(&mut self) -> bool {
        let branches = std::mem::take(&mut self.branches);
        let is_bare = !branches.is_empty() && *self == Self::default();
        self.branches = branches;
        is_bare
    }

    /// Turns alternatives between objects into one object that allows them all.
    pub(super) fn fold_branches(&mut self) {
        let mut branches = std::mem::take(&mut self.branches);
        branches.retain(|branch| branch.may_be("object"));
        branches.iter_mut().for_each(Self::fold_branches);
        let Some(first) = branches.first() else { return };

        let in_all = |name: &&String| branches.iter().all(|branch| branch.required.contains(*name));
        self.required.extend(first.required.iter().filter(in_all).cloned());
        let further = |branch: &Self| Vec::from_iter(branch.required.difference(&self.required).cloned()).join(" and ");
        let further: IndexSet<_> = branches.iter().map(further).collect();
        if !further.contains("") {
            self.notes.push(format!("Give {}.", Vec::from_iter(further).join(", or ")));
        }
        if self.others == Others::Unstated && branches.iter().any(|branch| branch.others != Others::Unstated) {
            let is_closed = branches.iter().all(|branch| branch.others == Others::Nothing);
            self.others = if is_closed { Others::Nothing } else { Others::Anything };
        }

        let mut merged = IndexMap::new();
        for (name, property) in branches.into_iter().flat_map(|branch| branch.properties) {
            merged.entry(name).or_insert(Self { is_impossible: true, ..Self::default() }).or(property);
        }
        for (name, property) in merged {
            self.properties.entry(name).or_insert(property);
        }
    }
}
