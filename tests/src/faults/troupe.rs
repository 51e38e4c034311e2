//! The processes of a run, as they come and go.

use super::{
    Actor, Broker, Stage,
    actor::Role,
    history::{ActorId, Fact},
};

pub(super) struct Troupe<'a> {
    stage: &'a mut Stage,
    urls: [String; 2],
    members: Vec<Member>,
    /// Those that were sent SIGTERM.
    leaving: Vec<Actor>,
}

struct Member {
    actor: Actor,
    role: Role,
    is_proxied: bool,
}

impl<'a> Troupe<'a> {
    pub fn new(stage: &'a mut Stage, broker: &Broker) -> Self {
        let urls = [broker.url(), broker.proxied_url()];
        Self { stage, urls, members: Vec::new(), leaving: Vec::new() }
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

    /// Starts a process, behind the proxy unless most of its role are.
    pub fn add(&mut self, role: Role) {
        let proxied = self.playing(role).filter(|member| member.is_proxied).count();
        let is_proxied = 2 * proxied <= self.count(role);
        let actor = self.stage.spawn(role, &self.urls[usize::from(is_proxied)]);
        self.members.push(Member { actor, role, is_proxied });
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
