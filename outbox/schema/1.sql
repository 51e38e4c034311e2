CREATE TABLE postroad_outbox (
    service       text COLLATE "C" NOT NULL,
    subject       text NOT NULL,
    id            text NOT NULL DEFAULT gen_random_uuid(),
    key           text,
    key_bytes     bytea,
    payload       text,
    payload_bytes bytea,
    headers       text,
    target        text,
    transport     text COLLATE "C" NOT NULL DEFAULT 'default',
    due_at        timestamptz,
    created_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    parked_reason text,
    seq           bigint GENERATED ALWAYS AS IDENTITY,
    txid          xid8 NOT NULL DEFAULT pg_current_xact_id(),
    PRIMARY KEY (txid, seq)
);
CREATE INDEX postroad_outbox_ready ON postroad_outbox (service, transport, seq)
    WHERE due_at IS NULL AND parked_reason IS NULL;
CREATE INDEX postroad_outbox_scheduled ON postroad_outbox (service, transport, due_at, seq)
    WHERE due_at IS NOT NULL;
CREATE INDEX postroad_outbox_cancel ON postroad_outbox USING hash (id)
    WHERE due_at IS NOT NULL;
CREATE INDEX postroad_outbox_parked ON postroad_outbox (service, seq)
    WHERE parked_reason IS NOT NULL;

-- Where the rows are that were committed after the snapshot `seen`. The settings keep the plan
-- on the primary key however stale the table's statistics are.
CREATE FUNCTION postroad_outbox_since(seen pg_snapshot)
RETURNS TABLE (service text, transport text, first_seq bigint, last_seq bigint)
LANGUAGE sql STABLE ROWS 1
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
    SELECT service, transport, min(ready), max(ready)
    FROM (
        SELECT pg_snapshot_xmax(seen), pg_snapshot_xmax(pg_current_snapshot())
        UNION ALL
        SELECT was_open, was_open FROM pg_snapshot_xip(seen) AS was_open
        WHERE pg_visible_in_snapshot(was_open, pg_current_snapshot())
    ) AS ended (low, high), LATERAL (
        SELECT service, transport,
            CASE WHEN due_at IS NULL AND parked_reason IS NULL THEN seq END AS ready
        FROM postroad_outbox WHERE txid BETWEEN low AND high OFFSET 0
    ) AS fresh
    GROUP BY service, transport
$$;

CREATE TABLE postroad_outbox_lease (
    service    text COLLATE "C" NOT NULL,
    transport  text COLLATE "C" NOT NULL,
    holder     text NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (service, transport)
);

CREATE TABLE postroad_inbox (
    service    text COLLATE "C" NOT NULL,
    handler    text COLLATE "C" NOT NULL,
    id         text COLLATE "C" NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (service, handler, id)
);
CREATE INDEX postroad_inbox_expiry ON postroad_inbox (expires_at);

CREATE TABLE postroad_schema (version integer PRIMARY KEY);
INSERT INTO postroad_schema VALUES (1);
