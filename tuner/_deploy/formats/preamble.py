"""The POSIX shell that the sh and slurm formats share: variables, libraries and placeholders."""

import base64
import hashlib
import shlex

from tuner._deploy.envfile import MODEL_FOLDERS, Deployment
from tuner._deploy.hook_archive import archive
from tuner._deploy.run import placeholder_values
from tuner._host.libraries import LIBRARIES
from tuner._runtime.options import EXPECTS_APPLY, HOOK, LAUNCH, SHARE_PORT
from tuner._space.environment import OWN_PATTERN, SAFEGUARD_PATTERN, TUNABLES, TUNING_PATTERN

_START = """\
tune_fail() { printf 'error: %s\\n' "$1" >&2; exit "${2:-1}"; }
[ "$#" -gt 0 ] || tune_fail "give the command to run as arguments" 2
"""

_CLEAR = """\
for tune_name in $(awk 'BEGIN {{ for (name in ENVIRON)
        if (name ~ /^({pattern}|{own})$/ && name !~ /^({kept}|GLIBC_TUNABLES|TUNE_STATUS)$/) print name }}'); do
    unset "$tune_name"
done
LD_PRELOAD=$(printf '%s\\n' "${{LD_PRELOAD-}}" | tr ': ' '\\n\\n' | grep -Ev '(^|/)({stems})|^$' | paste -sd: -)
[ -n "$LD_PRELOAD" ] || unset LD_PRELOAD
"""

_CLEAR_MALLOC_TUNABLES = """\
GLIBC_TUNABLES=$(printf '%s\\n' "${GLIBC_TUNABLES-}" | tr : '\\n' | grep -Ev '^glibc[.]malloc[.]|^$' | paste -sd: -)
[ -n "$GLIBC_TUNABLES" ] || unset GLIBC_TUNABLES
"""

_PRELOAD = """\
tune_prefix=$(dirname "$(dirname "$(command -v "$1")")")
tune_preload() {
    for tune_folder in "$tune_prefix/lib" "/usr/lib/$(uname -m)-linux-gnu" /usr/local/lib /usr/lib64 /usr/lib; do
        for tune_stem in $2; do
            for tune_path in "$1" "$tune_folder/$tune_stem".so "$tune_folder/$tune_stem".so.[0-9]*; do
                [ -f "$tune_path" ] || continue
                case $tune_path in *" "*)
                    export LD_LIBRARY_PATH="${tune_path%/*}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
                    tune_path=${tune_path##*/} ;;
                esac
                export LD_PRELOAD="$tune_path${LD_PRELOAD:+:$LD_PRELOAD}"
                return
            done
        done
    done
    tune_fail "${2%% *} is not installed on this host. Install it: $3"
}
"""

# Under a name of its own content, so that launchers of several versions can share a host.
_HOOK = """\
tune_unpack() {{
    base64 -d <<'TUNE_HOOK_END'
{encoded}TUNE_HOOK_END
}}
tune_keep_in() {{
    tune_hook=$1/hook-{digest}.zip
    [ "$(sha256sum < "$tune_hook" | cut -c1-12)" = {digest} ] ||
        {{ mkdir -p "$1" && tune_unpack > "$tune_hook.$$" && mv "$tune_hook.$$" "$tune_hook"; }}
}}
# Anyone may make a folder of this name, and must not get to choose the code that runs.
tune_own=${{TMPDIR:-/tmp}}/tune-$(id -u)
{{
    tune_keep_in "${{XDG_CACHE_HOME:-${{HOME:-/nonexistent}}/.cache}}/tune" ||
        {{ mkdir -p -m 700 "$tune_own" && [ -O "$tune_own" ] && [ ! -L "$tune_own" ] && tune_keep_in "$tune_own"; }} ||
        tune_hook=
}} 2>/dev/null
if [ -n "$tune_hook" ]; then
    export {switch}="$tune_hook" PYTHONPATH="$tune_hook${{PYTHONPATH:+:$PYTHONPATH}}"
else
    echo "warning: the model runs unchanged, since the hook can be written neither to ~/.cache nor to /tmp." >&2
fi
case ${{1##*/}}:${{2-}} in python*:--*) ;; python*:-*[IES]*)
    echo "warning: the model runs unchanged, since Python's -I, -E and -S keep the hook from starting." >&2 ;;
esac
"""

_SAME_CPU = """\
tune_cpu=$(awk '/^model name/ {{ sub(/^[^:]*:/, ""); $1 = $1; print; exit }}' /proc/cpuinfo)
[ -z "$tune_cpu" ] || [ "$tune_cpu" = {model} ] ||
    printf 'warning: these settings were measured on %s, and this is %s.\\n' {model} "$tune_cpu" >&2
"""

# One pass from left to right, so that a value is never searched for placeholders itself.
_FILL = """\
for tune_rest do
    shift
    tune_done=
    case $tune_rest in "{{{{"*"}}}}" | -*="{{{{"*"}}}}")
        tune_name=${{tune_rest#*"{{{{"}}; tune_name=${{tune_name%"}}}}"}}
        case $tune_name in *[!A-Za-z0-9_]*) ;; *) tune_done=${{tune_rest%%"{{{{"*}}"{{$tune_name}}"; tune_rest= ;; esac
    esac
    while :; do
        case $tune_rest in *"{{"*) ;; *) break ;; esac
        tune_done=$tune_done${{tune_rest%%"{{"*}}
        tune_rest=${{tune_rest#*"{{"}}
        case $tune_done in *'$' | *"{{") tune_done=$tune_done"{{"; continue ;; esac
        case $tune_rest in
{cases}
            *) tune_done=$tune_done"{{"; continue ;;
        esac
        tune_rest=${{tune_rest#*"}}"}}
    done
    set -- "$@" "$tune_done$tune_rest"
done
"""


def preamble(deployment: Deployment) -> str:
    plan, parts = deployment.plan, [_START]
    if values := placeholder_values(deployment):
        cases = (
            f'            "{name}}}"*) tune_done="$tune_done"{shlex.quote(value)} ;;' for name, value in values.items()
        )
        parts.append(_FILL.format(cases="\n".join(cases)))
    if plan.clears_inherited:
        stems = "|".join(library.stems[-1] for library in LIBRARIES.values())
        parts.append(_CLEAR.format(pattern=TUNING_PATTERN, own=OWN_PATTERN, kept=SAFEGUARD_PATTERN, stems=stems))
    if plan.clears_inherited or TUNABLES in plan.env:
        parts.append(_CLEAR_MALLOC_TUNABLES)
    if SHARE_PORT in plan.env:
        parts.append(f'export {LAUNCH}="$$-$(date +%s%N)"\n')
    for name, value in plan.env.items():
        inherited = f'"${{{name}:+:${name}}}"' if name in ("LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH") else ""
        others = f'"${{{name}:+${name}:}}"' if name == TUNABLES else ""
        parts.append(f"export {name}={others}{shlex.quote(value)}{inherited}\n")
    for variable, name in MODEL_FOLDERS.items():
        if variable in plan.env:
            parts.append(f'[ -d "${variable}" ] || export {variable}="$(cd "$(dirname "$0")" && pwd)/{name}"\n')
    if model := deployment.record.get("host", {}).get("CPU model"):
        parts.append(_SAME_CPU.format(model=shlex.quote(model)))
    if plan.hooked or plan.changes_model:
        content = archive()
        encoded, digest = base64.encodebytes(content).decode(), hashlib.sha256(content).hexdigest()[:12]
        parts.append(_HOOK.format(encoded=encoded, digest=digest, switch=HOOK if plan.hooked else EXPECTS_APPLY))
    if plan.preload:
        parts.append(_PRELOAD)
    for kind in reversed(plan.preload):
        arguments = deployment.libraries[kind], " ".join(LIBRARIES[kind].stems), LIBRARIES[kind].install
        parts.append(f"tune_preload {shlex.join(arguments)}\n")
    return "".join(parts)
