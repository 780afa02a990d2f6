#!/bin/sh
# The bare protocol, with no helper: one tool, which tells the date.
while read -r line; do
  id=$(printf '%s\n' "$line" | sed -n 's/^{"jsonrpc":"2.0","id":\([0-9]*\),.*/\1/p')
  case $line in
    *'"method":"initialize"'*) result='{"tools":[{"name":"today","description":"Tell the date.","effects":"none"}]}' ;;
    *'"method":"tool/call"'*) result="\"$(date +%F)\"" ;;
    *) continue ;;
  esac
  printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$result"
done
