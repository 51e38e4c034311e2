//! The processes of a run, as they come and go.

use super::{
    Actor, Broker, Stage,
    actor::{Role, Version},
    history::{ActorId, Fact},
};

/// The route of the processes that only send. Replicas get the others, if the broker has more.
pub(super) const SENDERS_ROUTE: usize = 0;

pub(super) struct Troupe<'a> {
    stage: &'a mut Stage,
    broker: &'a Broker,
    members: Vec<Member>,
    /// Those that were sent SIGTERM.
    leaving: Vec<Actor>,
}

struct Member {
    actor: Actor,
    role: Role,
    /// `None` if it reaches the broker directly.
    route: Option<usize>,
}

impl<'a> Troupe<'a> {
    pub fn new(stage: &'a mut Stage, broker: &'a Broker) -> Self {
        Self { stage, broker, members: Vec::new(), leaving: Vec::new() }
    }

    pub fn stage(&self) -> &Stage {
        self.stage
    }

    fn playing(&self, role: Role) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(move |member| member.role == role)
    }

    pub fn count(&self, role: Role) -> usize {
        self.playing(role).count()
    }

    /// Starts a process, behind proxies unless most of its role are.
    pub fn add(&mut self, role: Role) {
        let proxied = self.playing(role).filter(|member| member.route.is_some()).count();
        let is_proxied = 2 * proxied <= self.count(role);
        self.spawn(role, is_proxied.then(|| self.least_used_route(role)));
    }

    fn least_used_route(&self, role: Role) -> usize {
        if !Role::SERVICES.contains(&role) {
            return SENDERS_ROUTE;
        }
        let users = |&route: &usize| self.members.iter().filter(|m| m.route == Some(route)).count();
        (SENDERS_ROUTE + 1..self.broker.routes()).min_by_key(users).unwrap_or(SENDERS_ROUTE)
    }

    fn spawn(&mut self, role: Role, route: Option<usize>) -> ActorId {
        let url = route.map_or_else(|| self.broker.url(), |route| self.broker.proxied_url(route));
        let actor = self.stage.spawn(role, &url);
        let id = actor.id;
        self.members.push(Member { actor, role, route });
        id
    }

    /// The route of one of the service's replicas, unless all reach the broker directly.
    pub fn a_route_of(&self, service: Role) -> Option<usize> {
        self.playing(service).find_map(|member| member.route)
    }

    /// Replaces the replicas of each service one by one. An old one stops once its successor is ready.
    pub fn roll_out(&mut self, version: Version) {
        self.stage.setup.version = version;
        let mut old = Role::SERVICES.map(|service| -> Vec<_> {
            self.playing(service).map(|member| (member.actor.id, service, member.route)).collect()
        });
        while old.iter().any(|replicas| !replicas.is_empty()) {
            let mut successions = Vec::new();
            for (id, service, route) in old.iter_mut().filter_map(Vec::pop) {
                successions.push((id, self.spawn(service, route)));
            }
            for (id, successor) in successions {
                self.actor(successor).wait_until_ready();
                self.stop(id);
            }
        }
    }

    pub fn wait_until_ready(&self) {
        self.members.iter().for_each(|member| member.actor.wait_until_ready());
    }

    pub fn choose(&self, role: Role, choice: usize) -> ActorId {
        self.playing(role).nth(choice % self.count(role)).expect("each role is played").actor.id
    }

    /// A process prints its replica id when it is ready.
    pub fn with_replica_id(&self, replica: &str) -> Option<ActorId> {
        let mut actors = self.members.iter().map(|member| &member.actor);
        actors.find(|actor| actor.process.stdout().contains(replica)).map(|actor| actor.id)
    }

    pub fn actor(&self, id: ActorId) -> &Actor {
        &self.members[self.position(id)].actor
    }

    fn position(&self, id: ActorId) -> usize {
        self.members.iter().position(|member| member.actor.id == id).expect("a member")
    }

    /// Sends SIGKILL, and starts another in its place.
    pub fn kill(&mut self, id: ActorId) {
        let Member { actor, role, .. } = self.members.remove(self.position(id));
        self.expect(&actor, actor.process.status().is_none());
        actor.kill();
        self.add(role);
    }

    /// Sends SIGTERM, and does not wait for the end.
    pub fn stop(&mut self, id: ActorId) {
        let actor = self.members.remove(self.position(id)).actor;
        actor.wait_until_ready();
        actor.process.terminate();
        self.leaving.push(actor);
    }

    /// Stops all that play one of `roles`, and waits for all that are leaving.
    pub fn dismiss(&mut self, roles: &[Role]) {
        for &role in roles {
            while self.count(role) > 0 {
                self.stop(self.choose(role, 0));
            }
        }
        for actor in std::mem::take(&mut self.leaving) {
            self.expect(&actor, actor.process.wait().success());
        }
    }

    /// Logs go to a file, so anything on standard error is a panic.
    fn expect(&self, actor: &Actor, is_as_planned: bool) {
        let panics = actor.process.stderr();
        if !is_as_planned || !panics.is_empty() {
            eprintln!("Process {} failed ({:?}): {panics}", actor.id, actor.process.status());
            self.stage.recorder.record(Fact::Crashed(actor.id));
        }
    }
}
