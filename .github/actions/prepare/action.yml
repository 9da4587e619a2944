name: Prepare
description: Gives a container of Debian 12 with Rust what the tasks need.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        # Ubuntu's AppArmor keeps programs on the runner from making user namespaces, even in a container.
        restriction=/proc/sys/kernel/apparmor_restrict_unprivileged_userns
        if [ -e "$restriction" ]; then echo 0 > "$restriction"; fi
        git config --global --add safe.directory "$GITHUB_WORKSPACE"
        apt-get update -qq
        apt-get install -qq --yes --no-install-recommends python3-venv python3-dev procps
