"""The kernel launches, host round trips and roofline time of a program compiled for a GPU."""

import collections
import math
import re

LAUNCH_SECONDS, ROUND_TRIP_SECONDS = 3e-6, 15e-6  # assumed
BYTES_PER_SECOND, OPERATIONS_PER_SECOND = 3e12, 30e12
FREE_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
VIEW_OPCODES = FREE_OPCODES | {
    "broadcast",
    "slice",
    "dynamic-slice",
    "iota",
    "transpose",
    "reshape",
}
UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}
LABELED_LOOP = r'loop\d+_\)*/while"'  # `vmap` puts the label in parentheses

Instruction = collections.namedtuple("Instruction", "name shape opcode operands attributes")


def parse_hlo(text):
    """Map each computation's name to its instructions by name. The entry is under "ENTRY"."""
    computations = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations["ENTRY" if header[1] else header[2]] = {}
        elif match := re.match(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$", line):
            name, shape, opcode, operands, attributes = match.groups("")
            current[name] = Instruction(
                name, shape, opcode, re.findall(r"%([\w.-]+)", operands), attributes
            )
    return computations


def measure_shape(shape):
    """Return the element count and the bytes of an HLO shape, summed over a tuple."""
    parts = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    sizes = [
        (math.prod(int(n) for n in dims.split(",") if n), int(bits or 8) // 8)
        for bits, dims in parts
    ]
    return sum(n for n, _ in sizes), sum(n * width for n, width in sizes)


def count_work(kernel, siblings, computations):
    """Return the bytes that one kernel moves and the operations that it does."""
    if kernel.opcode != "fusion":
        shapes = [kernel.shape] + [siblings[name].shape for name in kernel.operands]
        return sum(measure_shape(shape)[1] for shape in shapes), 0
    body = computations[re.search(r"calls=%([\w.-]+)", kernel.attributes)[1]]

    def count_bytes_read(name):
        total = 0
        for user in (part for part in body.values() if name in part.operands):
            if user.opcode == "bitcast":
                total += count_bytes_read(user.name)
            elif user.opcode in ("slice", "dynamic-slice", "gather") and user.operands[0] == name:
                total += measure_shape(user.shape)[1]
            elif not (user.opcode in UPDATE_OPERAND and user.operands[0] == name):
                total = math.inf
        return min(total, measure_shape(body[name].shape)[1])

    byte_count, operation_count = measure_shape(kernel.shape)[1], 0
    for part in body.values():
        elements, size = measure_shape(part.shape)
        if part.opcode == "parameter":
            byte_count += count_bytes_read(part.name)
        elif part.opcode in UPDATE_OPERAND:
            byte_count += (
                measure_shape(body[part.operands[UPDATE_OPERAND[part.opcode]]].shape)[1] - size
            )
        elif part.opcode == "dot":
            left, right = (measure_shape(body[name].shape)[0] for name in part.operands[:2])
            operation_count += math.sqrt(left * right * elements)
        elif part.opcode == "reduce":
            operation_count += measure_shape(body[part.operands[0]].shape)[0]
        elif part.opcode not in VIEW_OPCODES:
            operation_count += elements
    return max(byte_count, 0), operation_count


def estimate_cost(computations, counts):
    """Return totals over the whole run, and the modelled seconds inside each loop's own body."""

    def get_loop_index(instruction):
        return int(re.findall(r"loop(\d+)_", instruction.attributes)[-1])

    def get_trip_count(instruction):
        known = re.search(r'known_trip_count":\{"n":"(\d+)"', instruction.attributes)
        return known and int(known[1])

    loops = [i for body in computations.values() for i in body.values() if i.opcode == "while"]
    copies = collections.Counter(
        get_loop_index(i) for i in loops if re.search(LABELED_LOOP, i.attributes)
    )
    totals, seconds_by_loop = collections.Counter(), collections.Counter()

    def add_round_trips(count, label):
        totals["round_trips"] += count
        seconds_by_loop[label] += count * ROUND_TRIP_SECONDS

    def visit(name, executions, label):
        for instruction in computations[name].values():
            attributes = instruction.attributes
            if instruction.opcode == "while":
                if trip_count := get_trip_count(instruction):
                    iterations = executions * trip_count
                elif re.search(LABELED_LOOP, attributes):
                    iterations = (
                        counts[get_loop_index(instruction)] / copies[get_loop_index(instruction)]
                    )
                else:
                    iterations, totals["uncounted_loops"] = (
                        executions,
                        totals["uncounted_loops"] + 1,
                    )
                scope = re.search(r'op_name="([^"]*)"', attributes)
                inner = re.sub(r"/while|/body|/closed_call", "", scope[1] if scope else label)
                if not trip_count:
                    add_round_trips(iterations + executions, inner)
                for role in ("condition", "body"):
                    visit(re.search(role + r"=%([\w.-]+)", attributes)[1], iterations, inner)
            elif instruction.opcode == "conditional":
                add_round_trips(executions, label)
                branches = [n for n in re.findall(r"%([\w.-]+)", attributes) if n in computations]
                for branch in branches:  # taken as equally likely
                    visit(branch, executions / len(branches), label)
            elif instruction.opcode in ("call", "async-start", "fusion-start"):
                visit(re.search(r"(?:to_apply|calls)=%([\w.-]+)", attributes)[1], executions, label)
            elif instruction.opcode not in FREE_OPCODES and not instruction.opcode.endswith(
                "-done"
            ):
                byte_count, operation_count = count_work(
                    instruction, computations[name], computations
                )
                totals.update(launches=executions, bytes=executions * byte_count, kernels=1)
                seconds = max(
                    LAUNCH_SECONDS,
                    byte_count / BYTES_PER_SECOND,
                    operation_count / OPERATIONS_PER_SECOND,
                )
                seconds_by_loop[label] += executions * seconds

    visit("ENTRY", 1, "outside loops")
    return totals, seconds_by_loop
