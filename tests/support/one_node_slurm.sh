#!/usr/bin/env bash
# Runs a command beside a one-node Slurm. Call it as root inside `unshare -nm`, so that it has only
# loopback and leaves the machine's own Slurm config alone: one_node_slurm.sh SCRATCH COMMAND...
set -euo pipefail
scratch=$1
shift
host=$(hostname -s)
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
mkdir -p "$scratch/state" "$scratch/spool"
printf '%s\n' ClusterName=test "SlurmctldHost=$host(127.0.0.1)" CommunicationParameters=NoCtldInAddrAny,NoInAddrAny \
  "AuthInfo=socket=$scratch/munge.sock" "StateSaveLocation=$scratch/state" "SlurmdSpoolDir=$scratch/spool" \
  "SlurmctldPidFile=$scratch/ctld.pid" "SlurmdPidFile=$scratch/d.pid" ProctrackType=proctrack/linuxproc \
  SelectType=select/cons_tres SelectTypeParameters=CR_Core_Memory SlurmdParameters=config_overrides \
  "NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000" "PartitionName=main Nodes=ALL Default=YES State=UP" \
  >"$scratch/slurm.conf"
mount --bind "$scratch" /etc/slurm
trap 'kill $(jobs -p); wait' EXIT
mungekey -c -k "$scratch/munge.key"
munged -F --key-file="$scratch/munge.key" --socket="$scratch/munge.sock" --pid-file="$scratch/munge.pid" \
  --seed-file="$scratch/seed" &
sleep 1
slurmctld -D &
slurmd -D &
sleep 5
"$@"
