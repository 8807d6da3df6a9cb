BEGIN TRANSACTION;
CREATE TABLE decisions (
        position INTEGER PRIMARY KEY,
        question TEXT NOT NULL,
        queue TEXT NOT NULL,
        subject TEXT NOT NULL,
        machine TEXT,
        choice TEXT,  -- NULL withdraws this person's decision
        who TEXT NOT NULL,
        decided_at TEXT NOT NULL,
        note TEXT NOT NULL
    );
INSERT INTO "decisions" VALUES(1,'5b3840a125489db7','deferred','1','''samuel clemens'' is not the gold ''Mark Twain'', but may be another name for it.','accept','script','2027-01-06T19:39:26+00:00','');
COMMIT;
PRAGMA user_version = 1;
