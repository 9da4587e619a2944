"""A trainer for the tests, written from the pipe's description in docs/dev/formats.md. Each task's meta steers it."""

import os
import socket
import threading
import time

import msgpack
import numpy as np
from safetensors.numpy import load_file, save_file

pipe, lock = socket.socket(socket.AF_UNIX), threading.Lock()
os.chdir(os.path.dirname(os.environ["FEDFERRY_PIPE"]))  # a socket's whole path may be too long
pipe.connect(os.path.basename(os.environ["FEDFERRY_PIPE"]))


def send(topic, data=None):
    message = msgpack.packb({"topic": topic, "data": data})
    with lock:
        pipe.sendall(len(message).to_bytes(4) + message)


def beat():
    while True:
        send("_HEARTBEAT_")
        time.sleep(5)


send("hello", {"fedferry_protocol": 2})
threading.Thread(target=beat, daemon=True).start()
reader, trained = pipe.makefile("rb"), {}
while (message := msgpack.unpackb(reader.read(int.from_bytes(reader.read(4)))))["topic"] not in ["_END_", "_ABORT_"]:
    if message["topic"] != "task":
        continue
    task = message["data"]
    model, meta = load_file(task["trainable"].decode()), task["meta"]
    result = {"task": task["id"], "params": "full", "metrics": {}, "meta": {"names": sorted(model), "seen": meta}}
    if task["name"] == "validate":
        result |= {"params": None, "metrics": {"sum": sum(float(value.sum()) for value in model.values())}}
    elif task["name"] == "train":
        trained = {name: np.asarray(value + 1) for name, value in model.items() if name != meta.get("leave_out")}
        if meta.get("difference"):
            trained, result["params"] = {name: np.ones_like(value) for name, value in model.items()}, "difference"
    save_file(trained, task["result"].decode())
    points = [["curve", float(step), "SCALAR", step, 0, time.time()] for step in range(meta.get("points", 0))]
    send("metrics", {"metrics": points, "dropped": 0})
    send("result", result)
