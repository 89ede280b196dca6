#!/bin/bash
{% for option, value in options.items() %}
#SBATCH --{{ option }}{{ "" if value is true else "=" + value | directive }}
{% endfor %}

fail() { echo "{{ failure }} $1" >&2; exit 1; }
{% for name, value in env.items() %}
export {{ name }}={{ value | quote }}
{% endfor %}
{% if setup %}
# A file that these lines read may have commands of its own that fail harmlessly.
trap '[ ${{ "{#" }}BASH_SOURCE[@]} -gt 1 ] || fail "in its setup, at: $(sed -n "${LINENO}p" "$0")"' ERR
{% for line in setup %}
{{ line }}
{% endfor %}
trap - ERR
{% endif %}
# SLURM's clients are called from here, since a container has none.
export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
stopped={{ stopped | quote }}$job
# On the warning signal or SIGTERM, scadapter saves and writes that file. This shell must outlive it.
trap : TERM USR1
srun --ntasks-per-node={{ tasks }} --cpus-per-task={{ cpus }} --kill-on-bad-exit=1 \
    {{ command | map("quote") | join(" ") }}{{ part }} --stop-file "$stopped"
code=$?
if rm "$stopped" 2>/dev/null; then
    # A job that its user has cancelled gets SIGTERM too, and must stay cancelled.
    [ "$(squeue --noheader --jobs="$job" --format=%T)" = RUNNING ] && scontrol requeue "$job"
    exit {{ stop_code }}
fi
[ $code = 0 ] || fail "with exit code $code."
