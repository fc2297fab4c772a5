# Prints CPUS@NODE for each instance, as tune itself would place them. A property test holds the two together.
# CPUS is empty under a quota that covers only some of the CPUs, since nothing may be pinned there.
function line(path,    text) { text = ""; getline text < (root path); close(root path); return text }
function field(path, name,    text, found) {
    while ((getline text < (root path)) > 0) if (index(text, name)) { found = text; sub(/.*:[ \t]*/, "", found) }
    close(root path); return found
}
function expand(list, set, value,    parts, ends, i, n, id) {
    n = split(list, parts, ",")
    for (i = 1; i <= n; i++) {
        if (split(parts[i], ends, "-") == 1) ends[2] = ends[1]
        for (id = ends[1] + 0; id <= ends[2] + 0; id++) { set[id] = value; if (id > last) last = id }
    }
}
function mark_slow(name,    cpu, speed, top, count) {
    for (cpu = 0; cpu <= last; cpu++) if ((speed[cpu] = line(CPU cpu name) + 0) > top) top = speed[cpu]
    for (cpu = 0; cpu <= last; cpu++) if (speed[cpu] && speed[cpu] < 0.85 * top) { slow[cpu] = 1; count++ }
    return count
}
# The tightest quota of this process's cgroup and its ancestors, in either version.
function quota(least,    text, words, n, own, path, folder, limit) {
    while ((getline text < (root "/proc/self/cgroup")) > 0) {
        split(text, words, ":"); sub(/^[^:]*:[^:]*:/, "", text)
        if (words[2] == "") own["cgroup2"] = text
        if (index("," words[2] ",", ",cpu,")) own["cgroup"] = text
    }
    while ((getline text < (root "/proc/self/mountinfo")) > 0) {
        n = split(text, words, " ")
        if (words[n - 2] != "cgroup2" && !(words[n - 2] == "cgroup" && index("," words[n] ",", ",cpu,"))) continue
        path = own[words[n - 2]]
        if (words[4] != "/") path = index(path "/", words[4] "/") == 1 ? substr(path, length(words[4]) + 1) : ""
        do {
            folder = words[5] path; text = line(folder "/cpu.max")
            split(text != "" ? text : line(folder "/cpu.cfs_quota_us") " " line(folder "/cpu.cfs_period_us"), limit, " ")
            if (limit[1] + 0 > 0 && limit[1] / limit[2] < least) least = limit[1] / limit[2]
        } while (sub(/\/[^\/]*$/, "", path))
    }
    return least < 1 ? 1 : int(least)
}
# Gives `wanted` instances of `size` cores to each group, over its nodes in turn. Pool 0 is the whole group.
function deal(size, wanted, by_socket, straddle,    g, i, p, n, pools, pool, name, members, by_node, turn, got, dealt,
              cpus, room, node, c, parts, k, j) {
    result = ""; placed = 0
    for (g = 1; g <= (by_socket ? sockets : 1); g++) {
        split("", pool); split("", members); split("", name); pools = by_node = got = 0
        for (i = 1; i <= cores; i++) if (!by_socket || socket_of[i] == g) {
            if (!(at[i] in name)) name[at[i]] = ++pools
            p = name[at[i]]; pool[p, ++members[p]] = i; pool[0, ++members[0]] = i
            if (members[p] >= size && !straddle) by_node = 1
        }
        for (turn = 0; got < wanted; turn++) {
            dealt = 0
            for (p = by_node; p <= by_node * pools && got < wanted; p++) {
                if ((turn + 1) * size > members[p]) continue
                cpus = ""; room = 0; node = at[pool[p, turn * size + 1]]
                for (k = 1; k <= size; k++) {
                    c = pool[p, turn * size + k]; if (at[c] != node) node = ""
                    n = split(own[c], parts, ",")
                    for (j = 1; j <= n && room < threads; j++) cpus = cpus (room++ ? "," : "") parts[j]
                }
                if (room < threads) return 0
                if (!bind_memory || field(NODE node "/meminfo", "MemTotal") + 0 == 0) node = ""
                result = result (shared ? "@" : cpus "@" node) "\n"; got++; dealt++; placed++
            }
            if (!dealt) return 0
        }
    }
    return 1
}
function fit(wanted, by_socket, straddle,    size) {
    for (size = 1; size <= cores; size++) if (deal(size, wanted, by_socket, straddle)) return result
    placed = 0; return ""
}
BEGIN {
    CPU = "/sys/devices/system/cpu/cpu"; NODE = "/sys/devices/system/node/node"
    expand(field("/proc/self/status", "Cpus_allowed_list"), allowed, 1)
    if ((text = line("/sys/devices/system/cpu/online")) != "") expand(text, online, 1)
    for (cpu in allowed) if (text != "" && !(cpu in online)) delete allowed[cpu]
    for (cpu in allowed) visible++
    expand(line("/sys/devices/system/node/online"), nodes, 1)
    for (node in nodes) expand(line(NODE node "/cpulist"), node_of, node)
    expand(atoms = line("/sys/devices/cpu_atom/cpus"), slow, 1)
    expand(low_power = line("/sys/devices/cpu_lowpower/cpus"), slow, 1)
    if (atoms low_power == "" && !mark_slow("/cpu_capacity")) mark_slow("/cpufreq/cpuinfo_max_freq")
    # The cores, sorted by kind, socket and node.
    for (cpu = 0; cpu <= last; cpu++) if ((cpu in allowed) && !(cpu in taken)) {
        split("", siblings); expand(line(CPU cpu "/topology/thread_siblings_list"), siblings, 1)
        list = cpu; socket = line(CPU cpu "/topology/physical_package_id") + 1
        for (other = cpu + 1; other <= last; other++) if ((other in siblings) && (other in allowed)) {
            taken[other] = 1; if (smt) list = list "," other
        }
        key = sprintf("%d %09d %05d %05d", cpu in slow, socket, node_of[cpu], cpu)
        for (i = ++found; i > 1 && order[i - 1] > key; i--) order[i] = order[i - 1]
        order[i] = key; cpus_of[key] = list; node_at[key] = node_of[cpu]; socket_at[key] = socket
    }
    budget = quota(visible); shared = budget < visible
    for (i = 1; i <= found && budget > 0; i++) {
        key = order[i]
        if (performance_only && substr(key, 1, 1) != substr(order[1], 1, 1)) break
        if (!(socket_at[key] in number_of)) number_of[socket_at[key]] = ++sockets
        n = split(cpus_of[key], parts, ","); list = ""
        for (j = 1; j <= n && budget > 0; j++) { list = list (j > 1 ? "," : "") parts[j]; budget-- }
        own[++cores] = list; at[cores] = node_at[key]; socket_of[cores] = number_of[socket_at[key]]
    }
    places = per_socket ? fit(per_socket, 1, 0) : ""; count = placed
    if (count < instances || !per_socket) {
        if ((anywhere = fit(instances ? instances : 1, 0, 0)) == "" && instances) anywhere = fit(instances, 0, 1)
        if (anywhere != "") places = anywhere
        else if (count) print "warning: only " count " of the " instances " measured instances fit here." | "cat >&2"
    }
    printf "%s", places
    if (places == "") print "error: the instances of " threads " thread(s) do not fit on the CPUs allowed here" | "cat >&2"
    exit places == ""
}
