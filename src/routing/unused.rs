//! Settings for a tenant that has no route. If its name is misspelt, the real one goes without.

use std::fmt;

use super::{Table, spelling};

/// Each search reads every tenant's name.
const MAX_SEARCHES: usize = 100;

pub(crate) struct UnusedTenant<'a> {
    pub(crate) name: &'a str,
    /// A tenant with routes, whose name is near.
    pub(crate) nearest: Option<&'a str>,
}

impl Table {
    /// Those under `tenants` in the config file that have no route.
    pub(crate) fn unused_tenants(&self) -> impl Iterator<Item = UnusedTenant<'_>> {
        let unused = self.limits.tenants.keys().filter(|name| self.routes_of(name).is_empty());
        unused.enumerate().map(|(index, name)| {
            let nearest = (index < MAX_SEARCHES).then(|| self.nearest_tenant(name)).flatten();
            UnusedTenant { name, nearest }
        })
    }

    fn nearest_tenant(&self, name: &str) -> Option<&str> {
        spelling::nearest(name, self.tenants_with_routes())
    }
}

impl fmt::Display for UnusedTenant<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("{:.300}", self.name);
        write!(f, "tenant {name:?} has settings, but no route")?;
        self.nearest.map_or(Ok(()), |nearest| write!(f, "; did you mean {nearest:?}?"))
    }
}
