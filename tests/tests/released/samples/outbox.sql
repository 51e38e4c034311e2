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

INSERT INTO postroad_outbox (seq, service, subject, id, key, key_bytes, payload, payload_bytes, headers, target, transport, due_at, created_at, parked_reason)
OVERRIDING SYSTEM VALUE VALUES
    ('1', 'shop', 'not a subject', 'c5ff5593-1511-4c12-9e3f-0ed9fbb554da', NULL, NULL, '{}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:39.005879+00', 'INVALID_SUBJECT: subject "not a subject" is not valid: it holds white space or a control character'),
    ('2', 'shop', 'order.placed', '01a2d72d-a6e7-7c05-9bbd-8f864a57345f', NULL, NULL, '{"order":100}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('3', 'shop', 'order.placed', '01a2d72d-a6e7-7818-8fad-202aa4ca5944', NULL, NULL, '{"order":101}', NULL, '{"trace":"one","none":null,"trace":"two","raw":[0,255,10],"empty":""}', NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('4', 'shop', 'order.placed', 'invoice 102/ü', NULL, NULL, '{"order":102}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('5', 'shop', 'order.placed', '01a2d72d-a6e7-7b2b-bedf-370235a60c9e', NULL, NULL, NULL, NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('6', 'shop', 'order.placed', '01a2d72d-a6e7-7bda-bef8-c8a289f80ed5', NULL, NULL, '', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('7', 'shop', 'order.placed', '01a2d72d-a6e7-745d-b9eb-886a52436a31', NULL, NULL, NULL, E'\\x009f9296ff', NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('8', 'shop', 'order.placed', '01a2d72d-a6e7-7cb6-a824-defaa76db013', NULL, E'\\x00ff01', '{"order":104}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('9', 'shop', 'order.placed', '01a2d72d-a6e7-74fd-a137-1f33f3354a7a', NULL, E'\\x00ff01', '{"order":105}', NULL, '{"trace":"one","none":null,"trace":"two","raw":[0,255,10],"empty":""}', NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('10', 'shop', 'order.placed', '01a2d72d-a6e7-7cf3-bec8-cc318aad2c0b', 'ada', NULL, NULL, NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('11', 'shop', 'order.placed', '01a2d72d-a6e7-7356-b46e-3ed424cf2136', 'zoë', NULL, '{"order":107}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('12', 'shop', 'order.placed', '01a2d72d-a6e7-788a-bb39-d8aefefff3e3', 'ada', NULL, '{"order":108}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('13', 'shop', 'order.placed', '01a2d72d-a6e7-757e-b759-ee89a9ab3c84', 'zoë', NULL, '{"order":109}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('14', 'shop', 'order.placed', '01a2d72d-a6e7-72ca-9415-fa54dce22c60', 'ada', NULL, '{"order":110}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('15', 'shop', 'order.placed', '01a2d72d-a6e7-7723-8a26-442f60f134c3', 'zoë', NULL, '{"order":111}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('16', 'shop', 'order.placed', '01a2d72d-a6e7-7308-b8c2-2c974d43777f', 'ada', NULL, '{"order":112}', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('17', 'shop', 'order.placed', '01a2d72d-a6e7-7710-8a4c-75a2fee40cd7', 'ada', NULL, '{"order":113}', NULL, NULL, 'billing', 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('18', 'shop', 'order.placed', '01a2d72d-a6e7-772b-94fa-45bf3306b8c1', 'ada', NULL, '{"order":114}', NULL, NULL, 'billing', 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('19', 'shop', 'order.placed', '01a2d72d-a6e7-7f35-bff5-ff44fb7e6d0e', 'ada', NULL, '{"order":115}', NULL, NULL, 'billing', 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('20', 'shop', 'stock.counted', '01a2d72d-a6e7-7911-9f5f-213ee1aa6536', 'tea', NULL, '1', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('21', 'shop', 'stock.counted', '01a2d72d-a6e7-7c32-b14c-ed5c9fccde2a', 'tea', NULL, '2', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('22', 'shop', 'stock.counted', '01a2d72d-a6e7-700f-9540-9f72aec93ada', NULL, NULL, '3', NULL, NULL, NULL, 'default', NULL, '2027-01-02 16:13:43.015+00', NULL),
    ('23', 'shop', 'order.reminded', '01a2d72d-a6fc-7692-a34f-3a53ebf4e8b0', NULL, NULL, '7', NULL, NULL, NULL, 'default', '2027-01-02 16:13:44.037077+00', '2027-01-02 16:13:43.036+00', NULL),
    ('24', 'shop', 'order.overdue', '01a2d72d-a6fd-71d0-b438-f7e5f6ff84bd', NULL, NULL, '7', NULL, NULL, NULL, 'default', '2126-12-09 16:13:43.037674+00', '2027-01-02 16:13:43.037+00', NULL);
SELECT setval(pg_get_serial_sequence('postroad_outbox', 'seq'), max(seq)) FROM postroad_outbox;

INSERT INTO postroad_inbox (service, handler, id, expires_at)
VALUES
    ('billing', 'book', '01a2d72d-9741-7454-8b7a-278f4a1398d3', '2126-12-09 16:13:39.031416+00'),
    ('billing', 'book', 'sha256:f501019e22516cb3dbc94eae9b73eb17ecdbc4b23c6dd2aa59c04afb834f358d', '2126-12-09 16:13:39.031532+00'),
    ('billing', 'book', 'transfer 2/ü', '2126-12-09 16:13:39.028662+00');
