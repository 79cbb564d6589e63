#!/bin/sh
# Sets up a one-node Slurm on Debian, for `make test ARGS="-m slurm"`. Run it as root.
apt-get install slurm-wlm munge
cat > /etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=main Nodes=ALL Default=YES State=UP
END
mkdir -p /var/spool/slurmctld /var/spool/slurmd
service munge start && slurmctld && slurmd
