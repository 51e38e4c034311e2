//! The few requests of Kafka's protocol that the cluster's controls need.
//!
//! A client library sends a request to a node of its own choice. That will not do here, because the
//! nodes can disagree: one that has just thawed still describes the cluster as it was before it froze.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A kind of request: its API key and the version that is used.
type Api = (i16, i16);

const METADATA: Api = (3, 4);
const FIND_COORDINATOR: Api = (10, 0);
const DESCRIBE_ACLS: Api = (29, 1);
const CREATE_ACLS: Api = (30, 1);
const DELETE_ACLS: Api = (31, 1);
/// Version 0 cannot say that the controller has changed, so a node would go on asking the old one.
const ELECT_LEADERS: Api = (43, 1);

/// The length of a null array. It stands for all topics.
const ALL_TOPICS: i32 = -1;

/// Where one partition is kept. The numbers are the ids of nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KafkaPartition {
    /// The node that takes its reads and writes, if it has one.
    pub leader: Option<usize>,
    /// The nodes that have a copy. The first is the one that Kafka prefers as the leader.
    pub replicas: Vec<usize>,
    /// Those of the replicas that are up to date.
    pub in_sync: Vec<usize>,
}

/// The cluster as one node sees it.
pub(super) struct Metadata {
    pub(super) live_nodes: usize,
    pub(super) topics: BTreeMap<String, Vec<KafkaPartition>>,
}

pub(super) fn metadata(address: &str) -> io::Result<Metadata> {
    let creates_topics = 0;
    let mut reply = Request::new(METADATA).int32(ALL_TOPICS).int8(creates_topics).send(address)?;
    let _throttle_time = reply.int32()?;
    let nodes = reply.array(|node| {
        let (id, _host, _port, _rack) =
            (node.int32()?, node.string()?, node.int32()?, node.string()?);
        Ok(id)
    })?;
    let (_cluster_id, _controller) = (reply.string()?, reply.int32()?);
    let topics = reply.array(|topic| {
        let (_error, name, _is_internal) = (topic.int16()?, topic.string()?, topic.bytes::<1>()?);
        let mut partitions = topic.array(read_partition)?;
        partitions.sort_by_key(|(index, _)| *index);
        Ok((name, partitions.into_iter().map(|(_, partition)| partition).collect()))
    })?;
    Ok(Metadata { live_nodes: nodes.len(), topics: topics.into_iter().collect() })
}

fn read_partition(reply: &mut Reply) -> io::Result<(i32, KafkaPartition)> {
    let (_error, index) = (reply.int16()?, reply.int32()?);
    let leader = usize::try_from(reply.int32()?).ok();
    let (replicas, in_sync) = (reply.array(Reply::node_id)?, reply.array(Reply::node_id)?);
    Ok((index, KafkaPartition { leader, replicas, in_sync }))
}

pub(super) fn coordinator(address: &str, group: &str) -> io::Result<usize> {
    let mut reply = Request::new(FIND_COORDINATOR).string(group).send(address)?;
    reply.expect_no_error()?;
    reply.node_id()
}

/// Asks for every partition to be led by its preferred replica. The metadata shows the outcome.
pub(super) fn elect_preferred_leaders(address: &str) -> io::Result<()> {
    let (preferred, timeout) = (0, TIMEOUT.as_millis() as i32);
    Request::new(ELECT_LEADERS)
        .int8(preferred)
        .int32(ALL_TOPICS)
        .int32(timeout)
        .send(address)
        .map(drop)
}

/// One rule of access for a user.
pub(super) struct Acl<'a> {
    pub(super) user: &'a str,
    pub(super) permission: Permission,
    pub(super) operation: KafkaOperation,
    pub(super) resource: Resource,
    pub(super) name: &'a str,
    pub(super) matching: Matching,
}

#[derive(Clone, Copy)]
pub(super) enum Permission {
    Deny = 2,
    Allow = 3,
}

/// What a user may be forbidden to do with a topic.
#[derive(Debug, Clone, Copy)]
pub enum KafkaOperation {
    /// Everything, even to learn that the topic exists.
    All = 2,
    /// To fetch its records, and to commit offsets for it.
    Read = 3,
    /// To produce records.
    Write = 4,
}

#[derive(Clone, Copy)]
pub(super) enum Resource {
    Topic = 2,
    Group = 3,
}

#[derive(Clone, Copy)]
pub(super) enum Matching {
    Literal = 3,
    Prefixed = 4,
}

impl Acl<'_> {
    /// [`exists`](Self::exists) shows the outcome.
    pub(super) fn create(&self, address: &str) -> io::Result<()> {
        self.append_to(Request::new(CREATE_ACLS).int32(1)).send(address).map(drop)
    }

    /// [`exists`](Self::exists) shows the outcome.
    pub(super) fn delete(&self, address: &str) -> io::Result<()> {
        self.append_to(Request::new(DELETE_ACLS).int32(1)).send(address).map(drop)
    }

    /// Whether the node at `address` enforces this rule.
    pub(super) fn exists(&self, address: &str) -> io::Result<bool> {
        let mut reply = self.append_to(Request::new(DESCRIBE_ACLS)).send(address)?;
        let _throttle_time = reply.int32()?;
        reply.expect_no_error()?;
        let (_error_message, resources) = (reply.string()?, reply.int32()?);
        Ok(resources > 0)
    }

    fn append_to(&self, request: Request) -> Request {
        let any_host = "*";
        request
            .int8(self.resource as i8)
            .string(self.name)
            .int8(self.matching as i8)
            .string(&format!("User:{}", self.user))
            .string(any_host)
            .int8(self.operation as i8)
            .int8(self.permission as i8)
    }
}

struct Request(Vec<u8>);

impl Request {
    fn new((key, version): Api) -> Self {
        let correlation_id = 0;
        Self(Vec::new()).int16(key).int16(version).int32(correlation_id).string("testbed")
    }

    fn int8(self, value: i8) -> Self {
        self.bytes(&value.to_be_bytes())
    }

    fn int16(self, value: i16) -> Self {
        self.bytes(&value.to_be_bytes())
    }

    fn int32(self, value: i32) -> Self {
        self.bytes(&value.to_be_bytes())
    }

    fn string(self, text: &str) -> Self {
        self.int16(text.len() as i16).bytes(text.as_bytes())
    }

    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn send(self, address: &str) -> io::Result<Reply> {
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(&Self(Vec::new()).int32(self.0.len() as i32).bytes(&self.0).0)?;
        let mut reply = Reply(io::BufReader::new(stream));
        let (_length, _correlation_id) = (reply.int32()?, reply.int32()?);
        Ok(reply)
    }
}

struct Reply(io::BufReader<TcpStream>);

impl Reply {
    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn int16(&mut self) -> io::Result<i16> {
        self.bytes().map(i16::from_be_bytes)
    }

    fn int32(&mut self) -> io::Result<i32> {
        self.bytes().map(i32::from_be_bytes)
    }

    fn node_id(&mut self) -> io::Result<usize> {
        usize::try_from(self.int32()?).map_err(io::Error::other)
    }

    /// A null string is read as an empty one.
    fn string(&mut self) -> io::Result<String> {
        let mut bytes = vec![0; usize::try_from(self.int16()?).unwrap_or(0)];
        self.0.read_exact(&mut bytes)?;
        String::from_utf8(bytes).map_err(io::Error::other)
    }

    fn array<T>(&mut self, item: impl Fn(&mut Self) -> io::Result<T>) -> io::Result<Vec<T>> {
        (0..self.int32()?).map(|_| item(self)).collect()
    }

    fn expect_no_error(&mut self) -> io::Result<()> {
        match self.int16()? {
            0 => Ok(()),
            code => Err(io::Error::other(format!("Kafka answered with the error code {code}"))),
        }
    }
}
