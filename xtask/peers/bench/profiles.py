"""Where the time goes in the sections that have missed a target. The benchmark prints it beside such a miss.

Unless one says otherwise, the shares are from `perf record` on two cores, and are of both cores' time.
"""

PROFILES = {
    "rounds": """Beside a bare round, the cores are idle for 2%, so overlapping has no more to give. AES-GCM takes 16%,
        averaging 11%, the kernel's handing out fresh pages 10%, BLAKE3 9%, copying to and from the kernel 8% and
        `memmove` 4%.""",
    "secure": """Its stages cannot overlap, as those of a plain round do. Widening, subtracting, checking, encoding and
        adding the masked values take 18%, and the masks' cipher 7%. AES-GCM takes 10% and BLAKE3 8%, and the cores are
        idle for 4%.""",
    "sites": """The kernel's handing out fresh pages takes 23%, and `malloc` and `free` 8%. Lookups in ordered maps and
        comparisons of names take 7%: the coordinator looks at every site once for each batch of answers, and the mean
        looks up each tensor of each result. The simulated sites share the cores, and each writes a new file in every
        round.""",
    "idle": """By a site's memory map, the program's code is 8.0 MiB, its constants 2.4 and the system's libraries 2.4.
        The heaps and stacks are about 1 MiB.""",
    "large": """Of the time of fedferry's threads, AES-GCM takes 23%, BLAKE3 12% and the kernel's locks 6%. No other
        function takes over 3%.""",
}


def explain_miss(section: str) -> str:
    profile = PROFILES.get(section, "It has no profile yet.")
    return f"`{section}` has missed a target. {' '.join(profile.split())}"
