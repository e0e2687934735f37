#!/usr/bin/env bash
# The rows are in baselines/published.sh.
exec bash "$(dirname "$0")/../baselines/published.sh" "$@"
