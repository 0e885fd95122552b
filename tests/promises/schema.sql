alter database postgres set timezone = 'UTC';

-- A row's fate says what happens while it is written, or while it is committed.
create table entries (
    key int,
    fate text,
    later int generated always as (case when fate = 'conflict in the commit' then key end) stored
        unique deferrable initially deferred
);
create index on entries (key);
create sequence keys;
-- No rollback undoes this sequence, so it shows that a stall or a slow commit has begun.
create sequence arrivals;
select nextval('arrivals');

create function stall(seconds float) returns text language plpgsql as $$
begin
    perform nextval('arrivals'), pg_sleep(seconds);
    return 'finished';
end $$;

create function meet_fate() returns trigger language plpgsql as $$
begin
    case new.fate
    when 'fail' then
        perform 1 / 0;
    when 'stall' then
        perform stall(60);
    when 'die', 'die in the commit' then
        perform pg_terminate_backend(pg_backend_pid()), pg_sleep(60);
    when 'slow commit' then
        -- Like the last steps of a real commit, this goes on in spite of a cancel.
        begin
            perform stall(0.01);
        exception when query_canceled then
        end;
    end case;
    return new;
end $$;

create trigger in_the_statement before insert on entries
    for each row when (new.fate in ('fail', 'stall', 'die')) execute function meet_fate();
create constraint trigger in_the_commit after insert on entries deferrable initially deferred
    for each row when (new.fate in ('die in the commit', 'slow commit')) execute function meet_fate();

create role tenant;
create table secrets as select unnest('{a,b}'::text[]) as owner;
grant select on secrets to tenant;
alter table secrets enable row level security;
create policy own on secrets using (owner = current_setting('app.tenant', true));

-- The two tables have one name, and columns of different types.
create schema other;
create table public.place as select 'public' as name;
create table other.place as select 'other' as name;
create table public.codes (code int);
create table other.codes (code text);

create function leave_state() returns text language plpgsql as $$
begin
    set work_mem = '77MB';
    create temporary table litter ();
    listen litter;
    return pg_advisory_lock(7)::text;
end $$;

-- A session reads the literal once, in the time zone that it has at the first call.
create function new_year() returns timestamptz language plpgsql as $$
begin
    return timestamptz '2025-01-01';
end $$;

create table items (id int primary key, later int unique deferrable initially deferred, tenant text
    default nullif(current_setting('app.tenant', true), ''));
create sequence tickets;

-- A custom setting that has once been set reads as '' afterwards, where a new session has NULL.
create view shown as select
    nullif(current_setting('app.tenant', true), '') as tenant,
    current_setting('statement_timeout') as timeout,
    current_setting('TimeZone') as zone,
    current_setting('transaction_isolation') as isolation;
