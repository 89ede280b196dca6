#!/bin/bash
{% for option, value in options.items() %}
#SBATCH --{{ option }}{{ "" if value is none else "=" + value | directive }}
{% endfor %}

{% for name, value in env.items() %}
export {{ name }}={{ value | quote }}
{% endfor %}
{% for line in setup %}
{{ line }}
{% endfor %}
# On the warning signal or SIGTERM, scadapter saves and requeues the job. This shell must outlive it.
trap : TERM USR1
srun --ntasks-per-node={{ options["ntasks-per-node"] }} --cpus-per-task={{ options["cpus-per-task"] }} --kill-on-bad-exit=1 \
    {{ command | map("quote") | join(" ") }}{{ part }}
