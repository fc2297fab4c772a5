# Prints CPUS@NODE for each instance, as tune itself would place them. A test holds the two together.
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
function deal(size,    g, i, p, n, pools, pool, name, members, most, turn, got, dealt, cpus, room, node, c, parts, k, j) {
    result = ""
    for (g = 1; g <= groups; g++) {
        split("", pool); split("", members); split("", name); pools = most = got = 0
        for (i = 1; i <= cores; i++) if (group[i] == g) {
            if (!(at[i] in name)) name[at[i]] = ++pools
            p = name[at[i]]; pool[p, ++members[p]] = i; pool[0, ++members[0]] = i
            if (members[p] > most) most = members[p]
        }
        for (turn = 0; got < wanted; turn++) {
            dealt = 0
            for (p = size <= most; p <= (size <= most) * pools && got < wanted; p++) {
                if ((turn + 1) * size > members[p]) continue
                cpus = ""; room = 0; node = at[pool[p, turn * size + 1]]
                for (k = 1; k <= size; k++) {
                    c = pool[p, turn * size + k]; if (at[c] != node) node = ""
                    n = split(own[c], parts, ",")
                    for (j = 1; j <= n && room < threads; j++) cpus = cpus (room++ ? "," : "") parts[j]
                }
                if (room < threads) return 0
                if (!bind_memory || field(NODE node "/meminfo", "MemTotal") + 0 == 0) node = ""
                result = result cpus "@" node "\n"; got++; dealt++
            }
            if (!dealt) return 0
        }
    }
    return 1
}
BEGIN {
    CPU = "/sys/devices/system/cpu/cpu"; NODE = "/sys/devices/system/node/node"; wanted = per_socket ? per_socket : 1
    expand(field("/proc/self/status", "Cpus_allowed_list"), allowed, 1)
    if ((text = line("/sys/devices/system/cpu/online")) != "") expand(text, online, 1)
    for (cpu in allowed) if (text != "" && !(cpu in online)) delete allowed[cpu]
    expand(line("/sys/devices/system/node/online"), nodes, 1)
    for (node in nodes) expand(line(NODE node "/cpulist"), node_of, node)
    if ((text = line("/sys/devices/cpu_atom/cpus")) != "") expand(text, slow, 1)
    else if (!mark_slow("/cpu_capacity")) mark_slow("/cpufreq/cpuinfo_max_freq")
    for (cpu = 0; cpu <= last; cpu++) if ((cpu in allowed) && !(cpu in taken)) {
        split("", siblings); expand(line(CPU cpu "/topology/thread_siblings_list"), siblings, 1)
        list = cpu; socket = line(CPU cpu "/topology/physical_package_id") + 1
        for (other = cpu + 1; other <= last; other++) if ((other in siblings) && (other in allowed)) {
            taken[other] = 1; if (smt) list = list "," other
        }
        key = sprintf("%d %09d %05d %05d", cpu in slow, socket, node_of[cpu], cpu)
        for (i = ++found; i > 1 && order[i - 1] > key; i--) order[i] = order[i - 1]
        order[i] = key; cpus_of[key] = list; node_at[key] = node_of[cpu]; socket_at[key] = per_socket ? socket : 0
    }
    # A quota does not show in the mask. Under v2 the tightest one may be an ancestor.
    budget = last + 1
    path = field("/proc/self/cgroup", "0::")
    do {
        if (split(line("/sys/fs/cgroup" path "/cpu.max"), quota, " ") == 2 && quota[1] + 0 > 0 && quota[1] / quota[2] < budget)
            budget = quota[1] / quota[2]
    } while (sub(/\/[^\/]*$/, "", path))
    if ((text = line("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") + 0) > 0) budget = text / line("/sys/fs/cgroup/cpu/cpu.cfs_period_us")
    budget = budget < 1 ? 1 : int(budget)
    for (i = 1; i <= found && budget > 0; i++) {
        key = order[i]
        if (performance_only && substr(key, 1, 1) != substr(order[1], 1, 1)) break
        if (!(socket_at[key] in group_of)) group_of[socket_at[key]] = ++groups
        n = split(cpus_of[key], parts, ","); list = ""
        for (j = 1; j <= n && budget > 0; j++) { list = list (j > 1 ? "," : "") parts[j]; budget-- }
        own[++cores] = list; at[cores] = node_at[key]; group[cores] = group_of[socket_at[key]]
    }
    for (size = 1; size <= cores; size++) if (deal(size)) { printf "%s", result; exit 0 }
    print "error: " wanted " instance(s) of " threads " thread(s) do not fit on the CPUs allowed here" | "cat >&2"
    exit 1
}
