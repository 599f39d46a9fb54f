"""Writes one process as `nsys export --type sqlite` would, with the columns of schema 3.20."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

PUSH_POP, START_END, DOMAIN_CREATE = 59, 60, 75  # NVTX_EVENTS.eventType
KERNEL, MEMCPY, MEMSET, RUNTIME = (
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "RUNTIME")
)

_GPU_WORK = "start end deviceId contextId greenContextId streamId correlationId globalPid"
# A column is an INTEGER unless it says otherwise.
COLUMNS = {
    "StringIds": "id value:TEXT",
    "TARGET_INFO_SESSION_START_TIME": "utcEpochNs utcTime:TEXT localTime:TEXT",
    "TARGET_INFO_GPU": "vmId id name:TEXT busLocation:TEXT totalMemory smCount uuid:TEXT"
    " chipName:TEXT cuDevice computeMajor computeMinor",  # Real files have 30 more.
    "META_DATA_EXPORT": "name:TEXT value:TEXT",
    "META_DATA_CAPTURE": "name:TEXT value:TEXT",
    KERNEL: f"{_GPU_WORK} demangledName shortName mangledName launchType cacheConfig"
    " registersPerThread gridX gridY gridZ blockX blockY blockZ staticSharedMemory"
    " dynamicSharedMemory localMemoryPerThread localMemoryTotal gridId sharedMemoryExecuted"
    " graphNodeId sharedMemoryLimitConfig",
    MEMCPY: f"{_GPU_WORK} bytes copyKind deprecatedSrcId srcKind dstKind srcDeviceId srcContextId"
    " dstDeviceId dstContextId migrationCause graphNodeId virtualAddress copyCount",
    MEMSET: f"{_GPU_WORK} value bytes graphNodeId memKind",
    RUNTIME: "start end eventClass globalTid correlationId nameId returnValue callchainId",
    "NVTX_EVENTS": "start end eventType rangeId category color text:TEXT globalTid endGlobalTid"
    " textId domainId uint64Value int64Value doubleValue:REAL uint32Value int32Value"
    " floatValue:REAL jsonTextId jsonText:TEXT binaryData:TEXT",
}
EXPORT_METADATA = {
    "EXPORT_PRODUCT_NAME": "NVIDIA Nsight Systems",
    "EXPORT_PRODUCT_VERSION": "2025.3.1.90",
    "EXPORT_SCHEMA_VERSION": "3.20.2",
    "EXPORT_PARAM_TIME_NORMALIZE": "false",
    "SIMULATED": "true",
}


class Export:
    """The rows of one process on GPU 0. Times are nanoseconds since `epoch_ns`."""

    def __init__(self, pid: int, epoch_ns: int, capture: dict[str, str]) -> None:
        self.pid = pid
        self.global_pid = 1 << 48 | pid << 24
        self.rows: dict[str, list[dict[str, object]]] = {}
        self.strings: dict[str, int] = {}
        self.domains = {"": 0}
        utc = f"{datetime.fromtimestamp(epoch_ns // 10**9, UTC):%Y-%m-%dT%H:%M:%S}"
        self.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=epoch_ns, utcTime=utc, localTime=utc)
        for table, values in ("META_DATA_EXPORT", EXPORT_METADATA), ("META_DATA_CAPTURE", capture):
            for name, value in values.items():
                self.add(table, name=name, value=value)

    def add(self, table: str, /, **row: object) -> int:
        """Add a row, with NULL in the other columns, and return its number from 1."""
        self.rows.setdefault(table, []).append(row)
        return len(self.rows[table])

    def string(self, value: str) -> int:
        if value not in self.strings:
            self.strings[value] = self.add("StringIds", id=len(self.strings) + 1, value=value)
        return self.strings[value]

    def runtime(self, name: str, start: int, end: int) -> int:
        """Add a CUDA call on the main thread, and return its correlation id."""
        return self.add(
            RUNTIME,
            start=start,
            end=end,
            eventClass=int(not name.startswith("cuda")),  # 1 is the driver API.
            globalTid=self.global_pid | self.pid,
            correlationId=len(self.rows.get(RUNTIME, ())) + 1,
            nameId=self.string(name),
            returnValue=0,
        )

    def gpu(self, table: str, start: int, end: int, launch: int, **row: object) -> None:
        """Add a kernel, a copy or a fill. `launch` is a correlation id."""
        where = {"deviceId": 0, "contextId": 1, "streamId": 7, "globalPid": self.global_pid}
        self.add(table, start=start, end=end, correlationId=launch, **(where | row))

    def kernel(self, name: str) -> dict[str, object]:
        """The columns that name a kernel, and placeholders for those that are never NULL."""
        short = name.partition("<")[0].removeprefix("void ").rpartition("::")[2]
        return {
            "demangledName": self.string(name),
            "shortName": self.string(short),
            "gridId": len(self.rows.get(KERNEL, ())) + 1,
            **{"registersPerThread": 64, "gridX": 128, "blockX": 256},
            **dict.fromkeys(("gridY", "gridZ", "blockY", "blockZ"), 1),
            **dict.fromkeys(("staticSharedMemory", "dynamicSharedMemory"), 0),
            **dict.fromkeys(("localMemoryPerThread", "localMemoryTotal"), 0),
        }

    def nvtx(
        self, text: str, start: int, end: int, domain: str = "", kind: int = PUSH_POP, tid: int = 0
    ) -> None:
        """Add a range, on the main thread unless `tid` names another."""
        thread = self.global_pid | (tid or self.pid)
        if domain not in self.domains:
            self.domains[domain] = len(self.domains)
            created = {"start": 0, "eventType": DOMAIN_CREATE, "text": domain, "globalTid": thread}
            self.add("NVTX_EVENTS", domainId=self.domains[domain], **created)
        row = {"start": start, "end": end, "eventType": kind, "globalTid": thread}
        if kind == START_END:
            row |= {"endGlobalTid": thread, "rangeId": len(self.rows.get("NVTX_EVENTS", ())) + 1}
        self.add("NVTX_EVENTS", textId=self.string(text), domainId=self.domains[domain], **row)

    def write(self, path: Path) -> None:
        """Replace the file. As in a default export, a table with no rows is left out."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("BEGIN")
            for table, rows in self.rows.items():
                columns = (column.partition(":") for column in COLUMNS[table].split())
                declared = ", ".join(f"{name} {kind or 'INTEGER'}" for name, _, kind in columns)
                db.execute(f"CREATE TABLE {table} ({declared})")
                for row in rows:
                    names, marks = ", ".join(row), ", ".join("?" * len(row))
                    db.execute(f"INSERT INTO {table} ({names}) VALUES ({marks})", [*row.values()])
