"""The mistakes that codegen could make with buffers that are in flight.

A fault is a generator over one function, as in in_ir.py. Programs are edited in
Protobuf's wire format, as lists of (field, value), with the fields of Program.proto.
"""

import struct

PROGRAM_FUNCTIONS = 4
NAME, BUFFERS, VIEWS, INSTRUCTIONS = 1, 4, 5, 6
BUFFER_BINDING, BUFFER_BYTES = 1, 2
INPUTS, OUTPUTS, WHEN, COLLECTIVE, WAIT, MOVE = 1, 2, 3, 12, 13, 17
COPY = 6
_VERSION_BYTES, _HEADER_BYTES = 32, 48


def _read_number(data, at):
    number = shift = 0
    while True:
        number |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return number, at


def _write_number(number):
    rest = number >> 7
    return (
        bytes([number & 127 | 128]) + _write_number(rest) if rest else bytes([number])
    )


def _decode(data):
    """For messages without floats: a value is an integer, or else bytes."""
    fields, at = [], 0
    while at < len(data):
        key, at = _read_number(data, at)
        value, at = _read_number(data, at)
        if key & 7:
            value, at = data[at : at + value], at + value
        fields.append((key >> 3, value))
    return fields


def _encode(fields):
    return b"".join(
        _write_number(field << 3) + _write_number(value)
        if isinstance(value, int)
        else _write_number(field << 3 | 2) + _write_number(len(value)) + value
        for field, value in fields
    )


def _unpack(data):
    numbers, at = [], 0
    while at < len(data):
        number, at = _read_number(data, at)
        numbers.append(number)
    return numbers


class Function:
    """`instructions` are dicts, in which a wait has the very dict that it awaits."""

    def __init__(self, file, position):
        self._file, self._position = file, position
        self._fields = _decode(_decode(file[_HEADER_BYTES:])[position][1])
        self.name = dict(self._fields)[NAME].decode()
        self.buffers, self.views, self.instructions = (
            [dict(_decode(value)) for field, value in self._fields if field == wanted]
            for wanted in (BUFFERS, VIEWS, INSTRUCTIONS)
        )
        self.flights = []
        for at, each in enumerate(self.instructions):
            if WAIT in each:
                start = dict(_decode(each[WAIT])).get(1, 0)
                each[WAIT] = self.instructions[start]
                self.flights.append((start, at))

    def list_views(self, at, *fields):
        packed = b"".join(self.instructions[at].get(field, b"") for field in fields)
        return _unpack(packed)

    def list_buffers(self, at, *fields):
        return {self.views[view].get(1, 0) for view in self.list_views(at, *fields)}

    def write(self, instructions):
        """The program's file, with these instructions in this function."""
        numbers = {id(each): at for at, each in enumerate(instructions)}
        fields = [entry for entry in self._fields if entry[0] != INSTRUCTIONS]
        for each in instructions:
            wait = (
                {WAIT: _encode([(1, numbers[id(each[WAIT])])])} if WAIT in each else {}
            )
            fields.append((INSTRUCTIONS, _encode((each | wait).items())))
        program = _decode(self._file[_HEADER_BYTES:])
        program[self._position] = PROGRAM_FUNCTIONS, _encode(fields)
        body, checksum = _encode(program), 0xCBF29CE484222325
        for byte in body:
            checksum = (checksum ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
        return (
            self._file[:_VERSION_BYTES] + struct.pack("<QQ", len(body), checksum) + body
        )

    def plan(self, place, removed=(), inserted=()):
        """`inserted` maps a position to the instruction that comes just before it."""
        inserted = dict(inserted)

        def plant():
            edited = []
            for at, each in enumerate(self.instructions):
                edited += [inserted[at]] if at in inserted else []
                edited += [] if at in removed else [each]
            if len(self.instructions) in inserted:
                edited.append(inserted[len(self.instructions)])
            return self.write(edited)

        return f"{self.name}, instruction {place}", plant

    def list_users(self, buffers, positions, *fields):
        return [at for at in positions if buffers & self.list_buffers(at, *fields)]

    def is_temporary(self, buffers):
        return all(BUFFER_BYTES in self.buffers[each] for each in buffers)


def list_functions(file):
    fields = enumerate(_decode(file[_HEADER_BYTES:]))
    return [
        Function(file, at) for at, (field, _) in fields if field == PROGRAM_FUNCTIONS
    ]


def free_in_flight(function):
    """Without its wait, the arena would give a buffer away as soon as it is sent."""
    for start, wait in function.flights:
        yield function.plan(start, [wait])


def reuse_in_flight(function):
    """Zeros are written to what is being sent or received."""
    for start, wait in function.flights:
        for view in function.list_views(start, INPUTS, OUTPUTS):
            if function.is_temporary({function.views[view].get(1, 0)}):
                clear = {OUTPUTS: _write_number(view), COPY: b""}
                for at in {start + 1, wait}:
                    yield function.plan(start, inserted={at: clear})


def wait_too_late(function):
    """The wait comes after all that uses the result."""
    end = len(function.instructions)
    for start, wait in function.flights:
        results = function.list_buffers(start, OUTPUTS)
        readers = function.list_users(results, range(wait, end), INPUTS)
        if readers and function.is_temporary(results):
            yield function.plan(
                start, [wait], {readers[-1] + 1: function.instructions[wait]}
            )


def start_too_early(function):
    """A collective or a move starts before anything has written what it sends."""
    for start, _ in function.flights:
        sent = function.list_buffers(start, INPUTS)
        writers = function.list_users(sent, range(start), OUTPUTS)
        if writers and function.is_temporary(sent):
            yield function.plan(
                start, [start], {writers[0]: function.instructions[start]}
            )


def drop_transfer(function):
    """A collective or a move is gone, and with it all that fills its result."""
    end = len(function.instructions)
    for start, wait in function.flights:
        results = function.list_buffers(start, OUTPUTS)
        if (
            function.is_temporary(results)
            and function.list_users(results, range(end), OUTPUTS) == [start]
            and function.list_users(results, range(wait, end), INPUTS)
        ):
            yield function.plan(start, [start, wait])


def wait_twice(function):
    for start, wait in function.flights:
        yield function.plan(start, inserted={wait: dict(function.instructions[wait])})


FAULTS = (
    free_in_flight,
    reuse_in_flight,
    wait_too_late,
    start_too_early,
    drop_transfer,
    wait_twice,
)
